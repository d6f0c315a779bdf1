"""After an interrupted change in place, no reader gets a mixture, and no work is lost or redone."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import BINARY, QUANTIZED, ROOT, build, contents, eventually, run, shell, write
from support.in_place import EDITS, INDEX, NEW, OLD, ONE, TWO, edit, loaded, model, pipeline, traced
from support.strace import killed

PREFIX = ("--rename", "^", "x.")
PREFIXED = {f"x.{name}": data for name, data in OLD.items()}
# Four hidden shards, the first index and two of the shards have been renamed by then.
HALF_WAY = 8


def half_converted(folder, **options):
    killed("convert", model(folder, **options), folder, *PREFIX, at=HALF_WAY)
    return folder


def files(folder):
    return {
        str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*") if it.is_file()
    }


def test_recover_finishes_or_abandons(tmp):
    before = files(model(tmp / "backup"))
    folder = half_converted(tmp / "model")
    for command in ("check", "info", "ls"):
        assert f"safetfs recover {folder}" in run(command, folder, code=1).stderr
    assert "undid" in run("recover", folder, "--abandon").stderr
    assert files(folder) == before
    assert "nothing to recover" in run("recover", folder).stderr
    assert "--rename ^ x." in run("recover", half_converted(folder)).stderr
    assert (loaded(folder), files(folder).keys()) == (PREFIXED, before.keys())
    run("check", folder)


def test_abandoning_a_mount_s_commit_keeps_the_staged_changes(tmp, root):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    with traced(point, "-e", "inject=rename:signal=KILL:when=5"):
        run("commit", point, code=1)
    assert "are kept" in run("recover", folder, "--abandon").stderr
    assert loaded(folder) == OLD
    run("unmount", edit(folder, "true"))
    assert loaded(folder) == NEW


def test_abandoning_puts_symlinks_back(tmp):
    blobs, folder = model(tmp / "blobs"), tmp / "model"
    shell("mkdir model; cd model; ln -s ../blobs/* .", tmp)
    killed("convert", folder, folder, *PREFIX, at=HALF_WAY)
    run("recover", folder, "--abandon")
    assert {it.name: it.readlink() for it in folder.iterdir()} == {
        it.name: Path("../blobs", it.name) for it in blobs.glob("[!.]*")
    }


def test_without_hard_links_a_commit_that_has_replaced_a_file_is_only_finished(tmp):
    folder = model(tmp / "model")
    faults = ["-e", "inject=linkat:error=EPERM", "-e", f"inject=rename:signal=KILL:when={HALF_WAY}"]
    run("convert", folder, folder, *PREFIX, prefix=["strace", "-o", os.devnull, *faults], code=None)
    assert "cannot be abandoned" in run("recover", folder, "--abandon", code=1).stderr
    run("recover", folder)
    assert loaded(folder) == PREFIXED


@pytest.mark.parametrize(("start", "size"), [("12B", "1GB"), ("1GB", "12B")])
def test_tidying_away_the_new_files_does_not_cost_the_old_ones(tmp, start, size):
    folder = tmp / "model"
    run("convert", model(tmp / "first"), folder, "--max-shard-size", start)
    before = set(os.listdir(folder))
    killed("convert", folder, folder, "--max-shard-size", size, at=1, call="unlink")
    for name in set(os.listdir(folder)) - before:
        if not name.startswith("."):
            (folder / name).unlink()
    assert "was interrupted" in run("check", folder, code=1).stderr
    run("convert", folder, folder, "--max-shard-size", size)
    assert loaded(folder) == OLD
    run("check", folder)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_restored_folder_stays_as_it_was_restored(tmp, mount, has_index):
    folder = model(tmp / "model", has_index=has_index)
    shell("cp -a model backup", tmp)
    killed("convert", folder, folder, *PREFIX, at=HALF_WAY if has_index else 3)
    shell("cp -a backup/* model/", tmp)
    run("unmount", mount(folder, "--output", folder, "--discard"))
    assert files(folder) == files(tmp / "backup")


def test_files_that_cannot_be_recognised_are_left_and_the_rest_set_aside(tmp):
    backup, folder = model(tmp / "backup"), half_converted(tmp / "model")
    shell("cp --remove-destination backup/* model/", tmp)
    said = run("convert", folder, folder, *PREFIX, code=1).stderr
    assert ("--abandon" in said, "move it away" in said) == (True, False)
    aside = folder / ".safetfs.abandoned-1"
    assert str(aside) in run("recover", folder, "--abandon").stderr
    assert (loaded(aside / "old"), loaded(aside / "new")) == (OLD, PREFIXED)
    shutil.rmtree(aside)
    assert files(folder) == files(backup)


def test_a_folder_whose_spool_was_removed_is_still_not_read_as_a_mixture(tmp):
    folder = half_converted(tmp / "model")
    shutil.rmtree(folder / ".safetfs.spool")
    assert "two versions" in run("info", folder, code=1).stderr
    assert "restore the folder" in run("recover", folder, code=1).stderr


@pytest.mark.parametrize("at", range(1, 9))
def test_a_reshard_with_no_index_is_finished_by_the_same_command(tmp, at):
    folder = model(tmp / "model", has_index=False)
    killed("convert", folder, folder, "--max-shard-size=8B", at=at)
    run("convert", folder, folder, "--max-shard-size=8B")
    assert (loaded(folder), len(list(folder.glob("*.safetensors")))) == (OLD, 3)


def test_a_half_committed_pipeline_is_not_read(tmp):
    refused = 0
    for at in range(1, 12):
        folder = pipeline(tmp / f"model{at}")
        killed("convert", folder, folder, "--rename", "$", "2", at=at)
        for source in (folder, folder / "unet"):
            done = run("info", source, "--json", code=None)
            refused += "two versions" in done.stderr
            names = json.loads(done.stdout)["tensors"] if done.returncode == 0 else []
            assert len({name.endswith("2") for name in names}) <= 1
        assert "interrupted" in run("check", folder, code=1).stderr
    assert refused > 5


def held_at(path, log, *words):
    """Starts the command, and returns once it is held for a while just before opening `path`."""
    delay = ["-e", "trace=openat,open", "-e", "inject=openat,open:delay_enter=2s:when=1"]
    command = ["strace", "-f", "-o", log, "-P", path, *delay, BINARY, *words]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    eventually(lambda: log.exists() and path.name in log.read_text())
    return process


def test_a_reader_that_a_commit_overtakes_gets_one_version(tmp):
    folder, out = model(tmp / "model"), tmp / "out.safetensors"
    reader = held_at(folder / TWO, tmp / "log", "convert", folder, out)
    run("convert", folder, folder, *PREFIX)
    assert (reader.communicate()[1].count("warning"), reader.returncode) == (0, 0)
    assert set(contents(out)) in (set(OLD), set(PREFIXED))


def test_a_reader_waits_for_a_running_commit(tmp):
    folder = model(tmp / "model")
    delay = ["strace", "-o", os.devnull, "-e", f"inject=rename:delay_enter=1s:when={HALF_WAY}"]
    with subprocess.Popen([*delay, BINARY, "convert", folder, folder, *PREFIX]):
        eventually(lambda: b".safetfs-" in (folder / INDEX).read_bytes())
        assert set(json.loads(run("info", folder, "--json").stdout)["tensors"]) == set(PREFIXED)


@pytest.mark.parametrize("name", ["model", "model/model.safetensors"])
def test_the_loser_of_a_race_is_not_told_to_move_the_winner_s_file(tmp, name):
    floats, out = build({"w": ("F32", [1], bytes(4))}), tmp / name
    write(tmp / "model/model.safetensors", floats)
    other = write(tmp / "other.safetensors", floats)
    loser = held_at(other, tmp / "log", "convert", out, out, "--blend", other)
    run("convert", out, out, "--set-metadata", "a=b")
    said = loser.communicate()[1]
    assert loser.returncode == 0 or ("again" in said and "move it away" not in said), said
    assert json.loads(run("info", out, "--json").stdout)["metadata"] == {"a": "b"}


@pytest.fixture(params=["folder", "file"])
def unreported(request, tmp):
    """A checkpoint that has been converted in place by a run that could not say so."""
    if request.param == "folder":
        out = model(tmp / "model")
    else:
        out = write(tmp / "model/model.safetensors", build(OLD))
    command = [BINARY, "convert", out, out, *PREFIX, "--json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "the edits were made" in done.stderr) == (1, True)
    return out


def test_nothing_in_between_makes_an_edit_happen_twice(tmp, unreported):
    out = unreported
    attempts = [
        ("convert", out, out, *PREFIX, "--set-metadata", "a=b"),
        ("convert", out, out, "--rename", "^(.)", "x.$1", "--dry-run"),
        ("convert", tmp / "model", tmp / "model", *PREFIX, "--max-shard-size", "5GB"),
        ("mount", out, tmp / "mnt", "--output", out),
        ("mount", tmp / "model", tmp / "mnt", "--output", tmp / "model", "--discard"),
    ]
    for words in attempts * 2:
        assert "had already changed" in run(*words, code=1).stderr
    assert "complete" in run("recover", out, "--abandon", code=1).stderr
    assert "interrupted" in run("check", out, code=1).stderr
    assert "not made again" in run("convert", out, out, *PREFIX).stderr
    assert set(contents(out)) == set(PREFIXED)
    assert not list(tmp.rglob("*.spool"))


def test_other_edits_follow_once_the_result_is_accepted(unreported):
    assert "do not make them again" in run("recover", unreported).stderr
    run("convert", unreported, unreported, "--drop", "x.a")
    assert set(contents(unreported)) == set(PREFIXED) - {"x.a"}


def test_a_record_does_not_outlive_its_result(tmp, unreported):
    write(unreported, build(OLD)) if unreported.is_file() else model(unreported)
    run("convert", unreported, unreported, *PREFIX)
    assert set(contents(unreported)) == set(PREFIXED)


def test_no_resume_notices_a_commit_that_took_effect(tmp, root):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    with traced(point, "-e", "inject=rename:signal=KILL:when=5"):
        run("unmount", point, code=1)
    words = ("mount", folder, point, "--output", folder, "--discard", "--no-resume")
    for _ in range(2):
        assert "already committed" in run(*words, code=1).stderr
    run("recover", folder)
    run(*words)
    assert loaded(folder) == NEW


@pytest.mark.parametrize("source", ["model", f"model/{ONE}", "link.safetensors"])
def test_the_source_of_staged_changes_is_not_replaced(tmp, source):
    folder, out = model(tmp / "model"), tmp / "elsewhere/out.safetensors"
    (tmp / "link.safetensors").symlink_to(folder / ONE)
    out.parent.mkdir()
    words = ("mount", tmp / source, tmp / "mnt", "--output", out)
    run(*words)
    shell("mv a z", tmp / "mnt/staging")
    write(tmp / "parts/p.safetensors", build({"p": b"p"}))
    attempts = [
        ("convert", folder, folder, *PREFIX),
        ("convert", folder / TWO, folder / ONE, "--force"),
        ("convert", tmp / "parts/p.safetensors", folder / ONE, "--force"),
        ("pack", tmp / "parts", folder / ONE, "--force"),
    ]
    assert all(f"changes to {out} are staged" in run(*it, code=1).stderr for it in attempts)
    run("unmount", tmp / "mnt", "--keep")
    assert all(f"changes to {out} are staged" in run(*it, code=1).stderr for it in attempts)
    other = edit(folder, "rm b", tmp / "other")
    assert f"changes to {out} are staged" in run("unmount", other, code=1).stderr
    run(*words)
    run("unmount", tmp / "mnt")
    run("unmount", other)
    assert ({"z", "b"} <= set(contents(out)), "b" in loaded(folder)) == (True, False)


def test_staged_changes_do_not_resume_over_other_quantization_settings(tmp):
    source, out = tmp / "model", tmp / "out.safetensors"
    shutil.copytree(QUANTIZED / "gptq-4bit", source)
    words = ("mount", source, tmp / "mnt", "--dequantize", "f32", "--output", out)
    run(*words)
    shell("""echo '{"a": "b"}' >__metadata__.json""", tmp / "mnt/staging")
    run("unmount", tmp / "mnt", "--keep")
    config = json.loads((source / "config.json").read_text())
    other = config["quantization_config"] | {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": other}))
    assert "config has changed" in run(*words, code=1).stderr
    (source / "config.json").write_text(json.dumps(config | {"note": "unrelated"}, sort_keys=True))
    assert "resumed" in run(*words).stderr


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("is_tidied", [False, True])
def test_an_interrupted_commit_of_each_version_is_recovered(tmp, version, is_tidied):
    """Each archive is a folder whose mount was killed between two shards, with its times."""
    shell(f"tar --no-same-owner -xf {ROOT}/tests/fixtures/spool-{version}-interrupted.tar.gz", tmp)
    folder = tmp / "model"
    assert "interrupted" in run("check", folder, code=1).stderr
    if is_tidied:
        (folder / ONE).unlink()
        before = files(folder)
        assert f"the new {folder / ONE} is gone" in run("recover", folder, code=1).stderr
        assert files(folder) == before
    else:
        run("unmount", edit(folder, "true"))
        assert (loaded(folder), list(folder.glob(".safetfs*"))) == (NEW, [])


@pytest.mark.parametrize("at", range(1, 13))
def test_abandoning_in_a_copy_that_has_lost_the_times(tmp, at):
    folder = pipeline(tmp / "first")
    before = files(folder)
    killed("convert", folder, folder, "--rename", "$", "2", at=at)
    shell("cp -r first copy", tmp)
    if run("recover", tmp / "copy", "--abandon", code=None).returncode == 0:
        shutil.rmtree(tmp / "copy/.safetfs.abandoned-1", ignore_errors=True)
        assert files(tmp / "copy") == before
    else:
        assert not (tmp / "copy/.safetfs.spool/journal.next").exists()


def test_abandoning_tells_copies_apart_that_differ_in_one_byte(tmp, root):
    old = {name: bytes(50_000) for name in OLD}
    folder = model(tmp / "first", old, has_index=False)
    point = edit(folder, "for f in a c; do printf X | dd of=$f bs=1 seek=999 conv=notrunc; done")
    with traced(point, "-e", "inject=rename:signal=KILL:when=2"):
        run("commit", point, code=1)
    shell("cp -r first copy", tmp)
    assert loaded(tmp / "copy") != old
    run("recover", tmp / "copy", "--abandon")
    assert loaded(tmp / "copy") == old


def test_a_variant_is_not_taken_for_a_model_that_was_put_there_since(tmp):
    variant = write(tmp / "model/model.fp16.safetensors", build({"v": b"v"}))
    folder = half_converted(tmp / "model")
    shell(f"rm model-* {INDEX}", folder)
    run("convert", folder, folder, *PREFIX)
    assert json.loads((folder / INDEX).read_text())["weight_map"].keys() == PREFIXED.keys()
    assert list(contents(variant)) == ["v"]


def test_a_record_survives_a_copy_that_loses_the_times(tmp, unreported):
    shell("mv model first; cp -r first model", tmp)
    for command in [("convert", unreported, unreported, *PREFIX), ("check", unreported)]:
        assert f"safetfs recover {unreported}" in run(*command, code=1).stderr
    assert "cannot be abandoned" in run("recover", unreported, "--abandon", code=1).stderr
    assert "seems to have the edits" in run("recover", unreported).stderr
    assert set(contents(unreported)) == set(PREFIXED)


@pytest.mark.parametrize("at", range(1, 11))
def test_an_interrupted_commit_to_a_component_shows_in_its_pipeline(tmp, at):
    folder = pipeline(tmp / "model")
    unet = folder / "unet"
    killed("convert", unet, unet, *PREFIX, at=at)
    for words in [("check", folder), ("recover", folder), ("convert", folder, folder, *PREFIX)]:
        assert f"safetfs recover {unet}" in run(*words, code=1).stderr
    if run("convert", folder, tmp / "out", code=None).returncode == 0:
        assert loaded(tmp / "out/unet") in (OLD, PREFIXED)


def test_changes_that_are_kept_in_place_are_not_stranded(tmp):
    folder = model(tmp / "model")
    run("unmount", edit(folder, EDITS), "--keep")
    write(tmp / "parts/p.safetensors", build({"p": b"p"}))
    assert "are staged over" in run("pack", tmp / "parts", folder / ONE, "--force", code=1).stderr
    other = edit(folder / ONE, "printf XXXX >b", tmp / "other")
    assert "are staged over" in run("unmount", other, code=1).stderr
    run("unmount", other, "--discard")
    run("unmount", edit(folder, "true"))
    assert loaded(folder) == NEW


def test_kept_changes_are_found_after_a_move_and_do_not_hold_up_a_copy(tmp):
    run("mount", model(tmp / "a/model"), tmp / "mnt", "--output", tmp / "a/out")
    shell("mv a z", tmp / "mnt/staging")
    run("unmount", tmp / "mnt", "--keep")
    shell("cp -a a/model a/copy; safetfs convert a/copy a/copy --drop a; mv a b", tmp)
    folder = tmp / "b/model"
    assert "are staged over" in run("convert", folder, folder, *PREFIX, code=1).stderr


def test_no_resume_notices_a_commit_that_more_changes_followed(tmp):
    folder = model(tmp / "model")
    point = edit(folder, f"{EDITS}; safetfs commit ..; rm f")
    run("unmount", point, "--keep")
    words = ("mount", folder, point, "--output", folder, "--discard", "--no-resume")
    assert "already committed some" in run(*words, code=1).stderr


@pytest.mark.parametrize("how", ["mv other model/unet", "ln -s ../other model/unet"])
@pytest.mark.parametrize("at", [6, 9])
def test_a_component_that_was_replaced_since_gets_no_other_weights(tmp, how, at):
    write(tmp / "other/model.safetensors", build({"theirs": b"t"}))
    folder = pipeline(tmp / "model")
    killed("convert", folder, folder, "--rename", "$", "2", at=at)
    shell(f"rm -r model/unet; {how}", tmp)
    run("recover", folder, code=None)
    run("recover", folder, "--abandon")
    assert os.listdir(folder / "unet") == ["model.safetensors"]


def test_links_to_a_half_committed_folder_are_not_read(tmp):
    folder = model(tmp / "model", has_index=False)
    shell("mkdir links; ln -s $PWD/model/* links", tmp)
    killed("convert", folder, folder, *PREFIX, at=2)
    assert "two versions" in run("info", tmp / "links", code=1).stderr


@pytest.mark.parametrize("case", ["renamed", "links"])
def test_kept_changes_are_found_by_another_path(tmp, case):
    folder = model(tmp / "model")
    shell("mkdir links; ln -s $PWD/model/* links", tmp)
    source, out = (folder, tmp / "out") if case == "renamed" else (tmp / "links", tmp / "links")
    run("mount", source, tmp / "mnt", "--output", out)
    shell("mv a z", tmp / "mnt/staging")
    run("unmount", tmp / "mnt", "--keep")
    if case == "renamed":
        folder = folder.rename(tmp / "base")
    assert "are staged over" in run("convert", folder, folder, *PREFIX, code=1).stderr


def test_a_script_can_start_again_once_its_commit_is_undone_by_hand(tmp):
    folder = model(tmp / "model")
    shell("cp -a model backup", tmp)
    run("unmount", edit(folder, f"{EDITS}; safetfs commit ..; rm f"), "--keep")
    shell("cp -a backup/* model", tmp)
    run("mount", folder, tmp / "mnt", "--output", folder, "--discard", "--no-resume")
