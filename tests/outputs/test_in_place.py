"""A folder that is its own output: only what changed is rewritten, and no crash mixes versions."""

import os
import random
import shutil
import signal

import pytest
from huggingface_hub import scan_cache_dir
from support import (
    build,
    contents,
    disk,
    eventually,
    has_ended,
    index_of,
    metadata_of,
    run,
    shell,
    status,
    write,
)
from support.in_place import (
    EDITS,
    FOUR,
    HOMES,
    INDEX,
    NEW,
    OLD,
    ONE,
    SPOOL,
    THREE,
    TWO,
    edit,
    identities,
    loaded,
    model,
    pipeline,
    traced,
)
from support.strace import each_step


def touched(folder, before):
    return {name for name, _ in before.items() ^ identities(folder).items()}


@pytest.mark.parametrize(
    ("script", "expected", "files"),
    [
        ("true", OLD, set()),
        ("printf X | dd of=c conv=notrunc", OLD | {"c": b"Xccc"}, {TWO}),
        ("printf XXXX | tee a >f", OLD | {"a": b"XXXX", "f": b"XXXX"}, {ONE, FOUR, INDEX}),
        ("cp a n; cp a.json n.json", OLD | {"n": b"aaaa"}, {FOUR, INDEX}),
        ("rm e", {name: OLD[name] for name in "abcdf"}, {THREE, INDEX}),
        (EDITS, NEW, {ONE, TWO, THREE, INDEX}),
    ],
    ids=["nothing", "one shard", "two shards", "added", "emptied", "several"],
)
def test_only_what_changed_is_touched(tmp, script, expected, files):
    folder = model(tmp / "model")
    before, index = identities(folder), (folder / INDEX).read_bytes()
    run("unmount", edit(folder, script))
    assert (loaded(folder), touched(folder, before)) == (expected, files)
    assert (folder / THREE).exists() == ("e" in expected)
    assert expected.keys() != OLD.keys() or (folder / INDEX).read_bytes() == index
    assert not [*folder.glob(".safetfs*"), *tmp.glob("*spool*")]
    assert not run("check", folder).stderr


def test_metadata_reaches_every_shard_and_outlasts_an_emptied_one(tmp):
    folder = model(tmp / "model")
    write(folder / THREE, build({"e": OLD["e"]}, {"format": "pt", "only": "here"}))
    run("unmount", edit(folder, "sed -i s/pt/np/ __metadata__.json; rm e"))
    assert metadata_of(folder / ONE) == {"format": "np", "only": "here"}
    assert metadata_of(folder / TWO) == metadata_of(folder / FOUR) == {"format": "np"}


def test_one_weights_file(tmp):
    folder = write(tmp / "model/model.safetensors", build(OLD)).parent
    write(folder / "pytorch_model.bin", b"other weights")
    before = identities(folder)
    assert "left out" not in run("unmount", edit(folder, EDITS)).stderr
    assert (loaded(folder), touched(folder, before)) == (NEW, {"model.safetensors"})


def test_shards_with_no_index_keep_their_numbers(tmp):
    folder = model(tmp / "model", has_index=False)
    before = identities(folder)
    run("unmount", edit(folder, EDITS))
    assert (loaded(folder), touched(folder, before)) == (NEW, {ONE, TWO, THREE})
    run("check", folder)


def test_an_index_of_any_name_as_the_source(tmp, mount):
    folder = model(tmp / "model")
    point = mount((folder / INDEX).rename(folder / "list.json"), "--output", folder)
    shell(f"{EDITS}; safetfs commit {point}; mv d z", cwd=point / "staging")
    run("unmount", point)
    (folder / "list.json").rename(folder / INDEX)
    assert loaded(folder) == {name.replace("d", "z"): data for name, data in NEW.items()}


def test_a_variant_beside_the_plain_weights(tmp, mount):
    folder = model(tmp / "model")
    write(folder / "model.fp16.safetensors", build({"a": b"half", "b": b"half"}))
    before = identities(folder)
    point = mount(folder, "--output", folder, "--variant", "fp16")
    shell(f"rm a; safetfs commit {point}; mv b z", cwd=point / "staging")
    run("unmount", point)
    assert touched(folder, before) == {"model.fp16.safetensors"}
    assert list(contents(folder / "model.fp16.safetensors")) == ["z"]


def test_a_pipeline(tmp):
    folder = pipeline(tmp / "model")
    (folder / "linked").symlink_to(model(tmp / "elsewhere"))
    point = edit(folder, "mv unet.a unet.z; mv vae.w unet.w")
    shell(f"cp unet.b vae.b; cp unet.b.json vae.b.json; safetfs commit {point}", point / "staging")
    shell("mv vae.b vae.v; mv vae.b.json vae.v.json", cwd=point / "staging")
    run("unmount", point)
    renamed = {name.replace("a", "z"): data for name, data in OLD.items()}
    assert loaded(folder / "unet") == renamed | {"w": b"wwww"}
    assert (loaded(folder / "vae"), loaded(tmp / "elsewhere")) == ({"v": b"bbbb"}, OLD)


def test_a_file_that_two_components_share_is_not_changed(tmp):
    folder = pipeline(tmp / "model")
    (folder / "linked").symlink_to("vae")
    point = edit(folder, "printf XXXX >vae.w")
    assert "hold other tensors too" in run("commit", point, code=1).stderr


def test_modes_and_owners_carry_over(tmp, root):
    folder = model(tmp / "model")
    shell(f"chown 12:34 {ONE} {INDEX}; chmod 440 {ONE} {INDEX}", cwd=folder)
    run("unmount", edit(folder, EDITS))
    assert shell(f"stat -c '%u:%g %a' {ONE} {INDEX}", cwd=folder) == "12:34 440\n" * 2


def test_committing_again_and_again(tmp):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    run("commit", point)
    assert (loaded(folder), os.listdir(folder / SPOOL / "data")) == (NEW, [])
    assert "nothing to commit" in run("commit", point).stderr
    before = identities(folder)
    shell(f"printf Y | dd of=f conv=notrunc; safetfs commit {point}", cwd=point / "staging")
    assert {name for name in touched(folder, before) if SPOOL not in name} == {FOUR}
    assert {name: (point / "tensors" / name).read_bytes() for name in OLD} == OLD
    shell(f"rm {point}/staging/d; safetfs unmount --keep {point}")
    assert "same mount command" in run("wait", folder, code=1).stderr
    edit(folder, "true")
    shell(f"fusermount3 -u {point}")
    assert "wrote" in run("wait", folder).stderr
    assert loaded(folder) == {"a": b"cccc", "b": b"Xbbb", "c": b"aaaa", "f": b"Yfff"}


def test_a_mount_point_inside_the_folder(tmp):
    folder = model(tmp / "model")
    shell("safetfs mount . mnt --output .", cwd=folder)
    shell(f"{EDITS}; safetfs commit ..; printf Y | dd of=f conv=notrunc", folder / "mnt/staging")
    run("unmount", folder / "mnt")
    assert loaded(folder) == NEW | {"f": b"Yfff"}


def test_a_hub_cache_s_snapshot(tmp):
    repository, commit = tmp / "hub/models--org--name", "0" * 40
    folder = model(repository / "snapshots" / commit)
    shutil.rmtree(folder / ".git")
    write(repository / "refs/main", commit.encode())
    for number, path in enumerate(list(folder.iterdir())):
        write(repository / f"blobs/{number}", path.read_bytes())
        path.unlink()
        path.symlink_to(f"../../blobs/{number}")
    before = identities(repository / "blobs")
    point = edit(folder, EDITS, tmp / "mnt")
    assert os.listdir(folder.parent) == [commit]
    run("unmount", point)
    assert (loaded(folder), touched(repository / "blobs", before)) == (NEW, set())
    assert {path.name for path in folder.iterdir() if path.is_symlink()} == {FOUR, "config.json"}
    assert not scan_cache_dir(tmp / "hub").warnings


@pytest.mark.parametrize("name", [ONE, FOUR, INDEX])
def test_someone_else_s_file_is_not_replaced(tmp, name):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    write(tmp / "theirs", b"theirs").rename(folder / name)
    for command in ("commit", "unmount"):
        assert f"{name} was changed by something else" in run(command, point, code=1).stderr
    assert (folder / name).read_bytes() == b"theirs"
    (folder / name).unlink()
    run("unmount", point)
    assert loaded(folder) == NEW


def test_refusals(tmp):
    folder = model(tmp / "model")
    words = ("mount", folder, tmp / "other", "--output", folder)
    assert "cannot be resharded" in run(*words, "--max-shard-size", "1GB", code=2).stderr
    point = edit(folder, "true")
    assert "another safetfs" in run(*words, code=1).stderr
    run("unmount", point)
    run("mount", folder, point, "--output", tmp / "copy")
    run("commit", point)
    words = ("mount", tmp / "copy", tmp / "other", "--output", tmp / "copy")
    assert "another safetfs" in run(*words, code=1).stderr


def test_a_shard_behind_a_linked_folder_is_not_written_through(tmp):
    folder = model(tmp / "model")
    write(tmp / "elsewhere" / FOUR, (folder / FOUR).read_bytes())
    (folder / "linked").symlink_to(tmp / "elsewhere")
    write(folder / INDEX, index_of(**HOMES | {"f": f"linked/{FOUR}"}))
    point = edit(folder, "printf XXXX >f")
    assert "cannot change" in run("commit", point, code=1).stderr
    assert loaded(folder) == OLD


def test_a_folder_that_is_a_mount_point_needs_room_for_what_changed(tmp, root):
    noise = random.Random(0).randbytes
    with disk(tmp / "volume", "ext4", "16M") as folder:
        size = shutil.disk_usage(folder).free // 10
        old = {name: noise(size) for name in "abcd"} | {"e": noise(size), "f": noise(3 * size)}
        point = edit(model(folder, old), "mv e z")
        run("commit", point)
        old["z"] = old.pop("e")
        shell("mv f y", cwd=point / "staging")
        assert "it needs" in run("commit", point, code=1).stderr
        assert loaded(folder) == old
        run("unmount", point, "--discard")
        assert not [*folder.glob(".safetfs*"), *tmp.glob("*spool*")]


def test_a_file_system_that_keeps_open_files(tmp):
    model(tmp / "real/model")
    shell("mkdir foreign; bindfs --no-allow-other real foreign", cwd=tmp)
    try:
        point = edit(tmp / "foreign/model", EDITS, tmp / "mnt")
        shell(f"safetfs commit {point}; mv {point}/staging/{{d,z}}")
        assert "left behind" not in run("unmount", point).stderr
        assert set(loaded(tmp / "real/model")) == set("abcfz")
    finally:
        shell("fusermount3 -uz foreign", cwd=tmp)


def test_a_file_system_without_hard_links(tmp, root):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    with traced(point, "-e", "inject=linkat:error=EPERM") as log:
        run("unmount", point)
    assert ("INJECTED" in log.read_text(), loaded(folder)) == (True, NEW)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "fault"), [("commit", "error=ENOSPC"), ("unmount", "signal=KILL")]
)
def test_a_fault_at_every_step(tmp, root, command, fault):
    folder = tmp / "model"

    def attempt(*options):
        shutil.rmtree(folder, ignore_errors=True)
        point = edit(model(folder), EDITS)
        pid = status(point)["pid"]
        with traced(point, *options) as log:
            done = run(command, point, code=None)
        assert loaded(folder) in ([NEW] if done.returncode == 0 else [OLD, NEW])
        if not has_ended(pid):
            os.kill(pid, signal.SIGKILL)
            eventually(lambda: has_ended(pid))
        edit(folder, "true")
        assert {name: (point / "staging" / name).read_bytes() for name in NEW} == NEW
        run("unmount", point)
        assert loaded(folder) == NEW
        assert set(os.listdir(folder)) == {ONE, TWO, FOUR, INDEX, "config.json", ".git"}
        return log

    log = attempt()
    # Opening a file to read it changes nothing, and is most of what a commit does.
    calls = [line for line in log.read_text().splitlines() if str(folder) in line]
    pairs = zip(each_step(log, folder), calls, strict=True)
    steps = [step for step, call in pairs if "O_RDONLY" not in call]
    assert len(steps) > 40
    for step in steps:
        print(step)
        attempt("-e", f"{step}:{fault}")


def test_a_commit_that_fails_half_way_is_finished_by_the_next(tmp, root):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    with traced(point, "-e", "inject=rename:error=EIO:when=5+"):
        assert "is not finished" in run("commit", point, code=1).stderr
        assert (loaded(folder), status(point)["pending"]["problems"]) == (NEW, [])
    shell("printf Y | dd of=a conv=notrunc", cwd=point / "staging")
    run("unmount", point)
    assert (loaded(folder), list(folder.glob(".safetfs*"))) == (NEW | {"a": b"Yccc"}, [])


def test_an_interrupted_commit_spares_someone_else_s_shard(tmp, root):
    folder = model(tmp / "model")
    point = edit(folder, EDITS)
    # After the two hidden links and the first index.
    with traced(point, "-e", "inject=rename:signal=KILL:when=4"):
        run("commit", point, code=1)
    assert ".safetfs-" in (folder / INDEX).read_text()
    write(tmp / "theirs", b"theirs").rename(folder / TWO)
    words = ("mount", folder, point, "--output", folder, "--discard")
    assert f"{TWO} was changed by something else" in run(*words, code=1).stderr
    assert (loaded(folder), (folder / TWO).read_bytes()) == (NEW, b"theirs")
    (folder / TWO).unlink()
    assert "finished an interrupted commit" in run(*words).stderr
    assert (loaded(folder), list(folder.glob(".safetfs-*"))) == (NEW, [])


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ("mv a z", 'still list "a", and would omit "z"'),
        ("printf X >a; sed -i s/4/1/g a.json", "have the old total size"),
        ("printf XXXX >a", None),
    ],
)
def test_one_shard_in_place_may_not_leave_a_stale_index(tmp, script, fault):
    folder = model(tmp / "model")
    said = run("unmount", edit(folder / ONE, script, tmp / "mnt"), code=int(bool(fault))).stderr
    assert f"{folder / INDEX} would {fault}" in said if fault else "warning" not in said
    assert loaded(folder) == (OLD if fault else OLD | {"a": b"XXXX"})
