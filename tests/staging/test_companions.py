"""companions/ edits a model's other files together with its weights."""

import os
import signal

import pytest
from support import build, contents, kill, run, shell, status, write

FILES = {"config.json": b'{"layers": 2}', "notes.md": b"notes", "tokenizer/vocab.txt": b"a\nb\n"}
EDITS = """
    sed -i s/2/1/ config.json; mv notes.md tokenizer/README.md; echo c >> tokenizer/vocab.txt
    mkdir -p new/deep empty; echo x > new/deep/x; echo old > config.json~; sync . config.json
"""


@pytest.fixture
def source(tmp):
    for name, data in FILES.items():
        write(tmp / "in" / name, data)
    write(tmp / "in/model.safetensors", build({"a": b"aaaa", "b": b"bb"}))
    return tmp / "in"


def tree(folder):
    """The files and folders that a loader would look at, apart from the weights."""
    paths = [path for path in folder.rglob("*") if ".safetensors" not in path.name]
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in paths
        if ".safetfs.spool" not in path.parts
    }


def as_on_a_disk(tmp, source, script):
    shell(f"cp -r {source} {tmp}/plain; cd {tmp}/plain; {script}")
    return tree(tmp / "plain")


@pytest.mark.parametrize(
    "script",
    [
        "true",
        EDITS,
        "rm -r tokenizer notes.md",
        "mv tokenizer words; mv words/vocab.txt .; : > notes.md",
        "rm -r tokenizer; echo file > tokenizer; rm notes.md; mkdir notes.md",
        "rm -r tokenizer; mkdir tokenizer; mv config.json notes.md; chmod 600 notes.md",
    ],
)
@pytest.mark.parametrize("stop", [None, signal.SIGKILL, "commit"])
@pytest.mark.parametrize("out", ["out", "in"])
def test_it_behaves_as_a_folder_and_is_committed(tmp, source, script, stop, out):
    before, expected = tree(source), as_on_a_disk(tmp, source, script)
    point, out, tensors = tmp / "mnt", tmp / out, contents(source)
    command = ("mount", source, point, "--output", out)
    run(*command)
    shell(script, point / "companions")
    if stop == "commit":
        run("commit", point)
    if stop:
        shell("sync staging", point)
        kill(point, signal.SIGKILL)
        run(*command)
    assert tree(point / "companions") == tree(point / "preview/model") == expected
    assert tree(point / "model") == tree(source)
    assert sorted(os.listdir(point / "staging")) == sorted(os.listdir(point / "tensors"))
    run("unmount", point)
    assert tree(out) == expected
    assert tree(source) == before or out == source
    assert contents(out) == tensors


def test_later_commits_in_place_leave_alone_what_others_did_meanwhile(mount, source):
    point = mount(source, "--output", source)
    shell("echo 1 > config.json; rm notes.md; safetfs commit ..", point / "companions")
    assert status(point)["pending"]["committed"]
    shell("echo 2 > config.json; echo back > notes.md; echo new > new.txt", source)
    shell("rm staging/b; echo c >> companions/tokenizer/vocab.txt; safetfs commit .", point)
    shell("echo d >> companions/tokenizer/vocab.txt", point)
    run("unmount", point)
    assert tree(source) == {
        "config.json": b"2\n",
        "new.txt": b"new\n",
        "notes.md": b"back\n",
        "tokenizer": None,
        "tokenizer/vocab.txt": b"a\nb\nc\nd\n",
    }


def test_a_commit_in_place_does_not_overwrite_another_s_edit(mount, source):
    point = mount(source, "--output", source)
    write(point / "companions/config.json", b"ours")
    write(source / "config.json", b"theirs")
    assert "config.json was changed by something else" in run("commit", point, code=1).stderr
    assert (source / "config.json").read_bytes() == b"theirs"


@pytest.mark.parametrize("name", ["config.json", "notes.md", "new.txt"])
def test_nor_one_that_was_made_between_two_mounts(tmp, source, name):
    command = ("mount", source, tmp / "mnt", "--output", source)
    run(*command)
    shell("echo ours | tee config.json new.txt; rm notes.md", tmp / "mnt/companions")
    run("unmount", tmp / "mnt", "--keep")
    write(source / name, b"theirs")
    run(*command)
    said = run("unmount", tmp / "mnt", code=1).stderr
    assert f"companions/{name}: was changed by something else" in said
    assert (source / name).read_bytes() == b"theirs"
    (source / name).rename(tmp / name)
    run("unmount", tmp / "mnt")
    assert tree(source).keys() == {"config.json", "new.txt", "tokenizer", "tokenizer/vocab.txt"}
    assert tree(source)["config.json"] == tree(source)["new.txt"] == b"ours\n"


@pytest.mark.parametrize(
    ("prepare", "edit"),
    [
        ("mv model.safetensors blob; ln -s blob model.safetensors", "rm blob"),
        ("mkdir b; mv model.safetensors b/1; ln -s b l; ln -s l/1 model.safetensors", "rm -r b"),
        ("ln -s tokenizer/vocab.txt link", "echo new > tokenizer/vocab.txt"),
        ("ln -s tokenizer link", "rm -r tokenizer"),
        ("touch tokenizer/.hidden", "rm -r tokenizer; echo file > tokenizer"),
        ("true", "mkdir model.safetensors"),
    ],
)
def test_a_change_in_place_that_would_harm_another_file_is_refused(mount, source, prepare, edit):
    shell(prepare, source)
    before, tensors, point = tree(source), contents(source), mount(source, "--output", source)
    shell(f"{edit}; rm ../staging/b", point / "companions")
    assert "nothing was written" in run("unmount", point, code=1).stderr
    assert (tree(source), contents(source)) == (before, tensors)


def test_a_renamed_companion_keeps_its_mode_under_any_name(mount, source):
    shell("chmod 600 config.json; chmod 700 notes.md", source)
    point = mount(source, "--output", source)
    shell("mv config.json config.json~; mv notes.md .run", point / "companions")
    run("unmount", point)
    assert shell("stat -c %a config.json~ .run", source).split() == ["600", "700"]
    assert (source / ".run").read_bytes() == FILES["notes.md"]


def test_status_lists_the_changes(tmp, mount, source):
    point = mount(source, "--output", tmp / "out")
    shell("echo 1 > config.json; rm notes.md", point / "companions")
    pending = status(point)["pending"]
    assert pending["companions"] == ["config.json", "notes.md"]
    assert "changed  companions/config.json" in run("status", point).stdout
    run("commit", point)
    shell("echo 2 > config.json", point / "companions")
    run("unmount", point)
    assert (tmp / "out/config.json").read_text() == "2\n"


def test_edits_resume_whatever_became_of_the_source_s_companions(tmp, source):
    command = ("mount", source, tmp / "mnt", "--output", tmp / "out")
    run(*command)
    script = "printf X | dd of=config.json conv=notrunc; rm notes.md; echo c >> tokenizer/vocab.txt"
    shell(script, tmp / "mnt/companions")
    run("unmount", tmp / "mnt", "--keep")
    shell("echo other > config.json; rm -r notes.md tokenizer; echo later > later.txt", source)
    run(*command)
    run("unmount", tmp / "mnt")
    assert tree(tmp / "out") == {
        "config.json": b'X"layers": 2}',
        "later.txt": b"later\n",
        "tokenizer": None,
        "tokenizer/vocab.txt": b"a\nb\nc\n",
    }


def test_a_half_written_companion_is_a_problem(tmp, source):
    command = ("mount", source, tmp / "mnt", "--output", tmp / "out")
    run(*command)
    file = os.open(tmp / "mnt/companions/config.json", os.O_WRONLY | os.O_TRUNC)
    kill(tmp / "mnt", signal.SIGKILL)
    with pytest.raises(OSError, match="not connected"):
        os.close(file)
    run(*command)
    assert "companions/config.json: was open" in run("commit", tmp / "mnt", code=1).stderr


def test_a_config_that_a_redirection_emptied_is_a_problem(tmp, mount, source):
    point = mount(source, "--output", tmp / "out")
    shell("jq . companions/config.json > companions/config.json", point)
    assert "companions/config.json: is empty" in run("unmount", point, code=1).stderr
    shell("jq -c '.layers = 1' model/config.json > companions/config.json", point)
    run("unmount", point)
    assert (tmp / "out/config.json").read_text() == '{"layers":1}\n'


def test_files_put_in_the_wrong_place_are_pointed_to_the_right_one(tmp, mount, source):
    point = mount(source, "--output", tmp / "out")
    shell("echo {} > staging/config.json; echo > staging/README.md", point)
    shell("cp model/model.safetensors companions/", point)
    cures = {each["file"]: each["cure"] for each in status(point)["pending"]["problems"]}
    assert "companions/" in cures["config.json"]
    assert "companions/" in cures["README.md"]
    assert "staging/" in cures["companions/model.safetensors"]
    shell("mv staging/{config.json,README.md} companions/; rm companions/*.safetensors", point)
    run("unmount", point)
    assert (tmp / "out/config.json").read_text() == "{}\n"


def test_a_file_output_has_none(tmp, mount, source):
    point = mount(source, "--output", tmp / "out.safetensors")
    assert not (point / "companions").exists()
    shell("echo {} > staging/config.json", point)
    assert "when its output is a folder" in run("commit", point, code=1).stderr


def test_a_new_checkpoint_can_have_them(tmp):
    run("create", tmp / "out", tmp / "mnt")
    write(tmp / "mnt/staging/a.safetensors", build({"a": b"a"}))
    write(tmp / "mnt/companions/config.json", b"{}")
    run("unmount", tmp / "mnt")
    assert tree(tmp / "out") == {"config.json": b"{}"}
    assert list(contents(tmp / "out")) == ["a"]


def test_a_name_that_is_not_utf_8_passes_through(tmp, mount, source):
    name = os.fsdecode(b"caf\xe9.txt")
    write(source / name, b"latin")
    point = mount(source, "--output", tmp / "out")
    shell("rm notes.md", point / "companions")
    run("unmount", point)
    assert (tmp / "out" / name).read_bytes() == b"latin"
