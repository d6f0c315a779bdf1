"""What a commit may replace, and what it writes."""

import json
import mmap
import os
import random
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save
from support import (
    BINARY,
    EXAMPLE,
    build,
    contents,
    disk,
    eventually,
    index_of,
    run,
    shell,
    spool_of,
    status,
    write,
)


@pytest.fixture
def source(tmp):
    return write(tmp / "m.safetensors", build({"z": b"zzz", "a": ("F32", [1], b"aaaa")}))


def data_offset(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


def test_a_rename_leaves_the_data_where_it_was(tmp, mount, source):
    before, point = data_offset(source), mount(source, "--output", source)
    (point / "staging/z").rename(point / "staging" / ("long" * 50))
    run("unmount", point)
    assert data_offset(source) % 4096 == before % 4096
    assert source.read_bytes()[data_offset(source) :] == b"zzzaaaa"
    assert contents(source)["long" * 50][2] == b"zzz"
    assert not spool_of(source).exists()


def test_anything_more_is_canonical(tmp, mount, source):
    point = mount(source, "--output", tmp / "out.safetensors")
    np.save(point / "staging/n.npy", np.ones(2))
    run("unmount", point)
    assert (tmp / "out.safetensors").read_bytes() == save(
        load(source.read_bytes()) | {"n": np.ones(2)}
    )


def test_an_untouched_staging(tmp, mount, source):
    before = source.stat()
    run("unmount", mount(source, "--output", source))
    assert (source.stat().st_ino, source.stat().st_mtime) == (before.st_ino, before.st_mtime)
    run("create", tmp / "new.safetensors", tmp / "mnt")
    assert os.listdir(tmp / "mnt/staging") == []
    shell("umount mnt || fusermount3 -u mnt; safetfs wait new.safetensors", cwd=tmp)
    assert not list(tmp.glob("*new*"))
    run("unmount", mount(source, "--output", tmp / "copy.safetensors"))
    assert contents(tmp / "copy.safetensors") == contents(source)


@pytest.mark.parametrize(
    ("prepare", "words", "reason"),
    [
        ("touch o.safetensors", ["o.safetensors"], "--force"),
        ("ln m.safetensors o.safetensors", ["o.safetensors"], "--force"),
        ("mkdir o.safetensors", ["o.safetensors", "--force"], "is a folder"),
        ("mkdir o; touch o/x", ["o", "--force"], "not empty"),
        ("touch o.dat", ["o.dat", "--force"], "is a file"),
        ("mkdir d; ln -s d o", ["o"], "symlink"),
        ("", ["mnt/o.safetensors"], "overlaps the mount point"),
        ("", ["mnt"], "overlaps the mount point"),
        ("", ["absent/o.safetensors"], "absent"),
    ],
)
def test_refused_outputs(tmp, source, prepare, words, reason):
    shell(prepare, cwd=tmp)
    assert reason in run("mount", source, "mnt", "--output", *words, cwd=tmp, code=1).stderr
    assert not list(tmp.glob("**/*.spool"))


def test_modes(tmp, source):
    out = tmp / "o.safetensors"
    shell(f"umask 027; safetfs mount {source} mnt --output {out}; safetfs unmount mnt", cwd=tmp)
    assert out.stat().st_mode & 0o777 == 0o640
    out.chmod(0o604)
    shell(f"safetfs mount {EXAMPLE} mnt --output {out} --force; safetfs unmount mnt", cwd=tmp)
    assert (out.stat().st_mode & 0o777, contents(out)) == (0o604, contents(EXAMPLE))


def test_a_cache_s_symlink_is_replaced_and_its_blob_kept(tmp, mount):
    blob = write(tmp / "blobs/1234", EXAMPLE.read_bytes())
    link = tmp / "snapshot/model.safetensors"
    link.parent.mkdir()
    link.symlink_to("../blobs/1234")
    point = mount(link.parent, "--output", link)
    (point / "staging/step").unlink()
    run("unmount", point)
    assert blob.read_bytes() == EXAMPLE.read_bytes()
    assert not link.is_symlink()
    assert "step" not in contents(link)


@pytest.mark.parametrize(
    ("out", "meddling"),
    [
        ("o.safetensors", "echo >>o.safetensors"),
        ("m.safetensors", "echo >t; mv t m.safetensors"),
        ("o", "touch o/notes"),
    ],
)
def test_only_our_own_unchanged_commit_is_replaced(tmp, mount, source, out, meddling):
    point = mount(source, "--output", tmp / out)
    for old, new in ("zy", "yx"):
        (point / "staging" / old).rename(point / "staging" / new)
        run("commit", point)
        assert set(contents(tmp / out)) == {"a", new}
    shell(f"{meddling}; rm {point}/staging/a", cwd=tmp)
    for command in ("commit", "unmount"):
        assert "was changed" in run(command, point, code=1).stderr
    shutil.move(tmp / out, tmp / "theirs")
    run("unmount", point)
    assert set(contents(tmp / out)) == {"x"}


def test_shards_are_kept_or_merged(tmp, mount):
    write(tmp / "in/1", build({"a": b"a" * 9, "b": b"b"}, {"format": "pt"}))
    write(tmp / "in/2.safetensors", build({"c": b"c"}, {"format": "pt"}))
    write(tmp / "in/m.safetensors.index.json", index_of(a="1", b="1", c="2.safetensors"))
    said = run("mount", tmp / "in", tmp / "m", "--output", tmp / "in/2.safetensors", code=1).stderr
    assert "one of the source's shards" in said
    point = mount(tmp / "in", "--output", tmp / "kept")
    (point / "staging/a").rename(point / "staging/z")
    run("unmount", point)
    one, two = (f"m-0000{n}-of-00002.safetensors" for n in (1, 2))
    index = json.loads((tmp / "kept/m.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 11}, "weight_map": {"b": one, "c": two, "z": one}}
    run("check", tmp / "kept")
    run("unmount", mount(tmp / "kept", "--output", tmp / "merged", "--max-shard-size", "1GB"))
    assert os.listdir(tmp / "merged") == ["m.safetensors"]
    assert contents(tmp / "merged") == contents(tmp / "kept")


def test_two_daemons_cannot_share_an_output(tmp, mount, source):
    point = mount(source, "--output", source)
    (point / "staging/z").unlink()
    said = run("mount", source, tmp / "b", "--output", source, "--discard", code=1).stderr
    assert "another safetfs" in said
    run("unmount", point)
    assert set(contents(source)) == {"a"}


def test_xfs_shares_the_unedited_data(tmp, root, mount):
    noise = random.Random(0).randbytes
    tensors = {f"t{number}": noise(700_001) for number in range(60)}
    with disk(tmp / "xfs", "xfs", "320M") as folder:
        assert "mount point" in run("create", folder, tmp / "m", code=1).stderr
        point = mount(write(folder / "m", build(tensors)), "--output", folder / "o.safetensors")
        shell(
            "mv t0 first; printf EDIT | dd of=t30 conv=notrunc; sync -f " + str(folder),
            point / "staging",
        )
        free = shutil.disk_usage(folder).free
        run("unmount", point)
        assert free - shutil.disk_usage(folder).free < 8_000_000
        tensors |= {"first": tensors.pop("t0"), "t30": b"EDIT" + tensors["t30"][4:]}
        assert {n: t[2] for n, t in contents(folder / "o.safetensors").items()} == tensors


@pytest.mark.parametrize("out", ["m.safetensors", "o.safetensors"])
def test_a_commit_that_was_overwritten_is_not_taken_for_done(tmp, mount, source, out):
    point = mount(source, "--output", tmp / out, "--force")
    shell(f"rm {point}/staging/z; safetfs commit {point}; cp {EXAMPLE} t; mv t {out}", cwd=tmp)
    assert "was changed" in run("unmount", point, code=1).stderr
    shell(f"rm {out}; safetfs unmount {point}", cwd=tmp)
    assert set(contents(tmp / out)) == {"a"}


def test_a_folder_is_written_again_when_its_other_inputs_change(tmp, source):
    write(tmp / "in/config.json", b"old")
    source.rename(tmp / "in/m.safetensors")
    said = run("mount", "in", "mnt", "--output", "in/n.safetensors", cwd=tmp, code=1).stderr
    assert "second checkpoint" in said
    shell("safetfs mount in mnt --output o; safetfs commit mnt; printf new >in/config.json", tmp)
    shell("safetfs commit mnt; safetfs unmount --keep mnt", tmp)
    assert (tmp / "o/config.json").read_text() == "new"
    shards = "--max-shard-size 4 --allow mismatch"
    shell(f"safetfs mount in mnt --output o {shards}; safetfs unmount mnt", tmp)
    assert len(list((tmp / "o").glob("*.safetensors"))) == 2


@pytest.mark.slow
def test_a_header_over_the_limit_is_found_before_unmounting(tmp, mount):
    point = mount(EXAMPLE, "--output", tmp / "o.safetensors")
    write(point / "staging/__metadata__.json", b'{"a": "%s"}' % (b"x" * 99_999_900))
    said = run("unmount", point, code=1).stderr
    assert "over the limit" in said
    assert "stays mounted" in said


def test_staged_files_can_be_read_throughout_commits_in_place(tmp, mount):
    data = b"a" * (1 << 20)
    source = write(tmp / "m.safetensors", build({"a": data}))
    staged, is_done = mount(source, "--output", source) / "staging/a", threading.Event()

    def read():
        with open(os.open(staged, os.O_DIRECT), "rb", 0) as file, mmap.mmap(-1, len(data)) as into:
            while not is_done.is_set():
                assert os.preadv(file.fileno(), [into], 0) == len(data)
                assert into[:] == data

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(4)]
        try:
            for _ in range(30):
                with staged.open("r+b") as file:
                    file.seek(8192)
                    file.write(data[:4096])
                run("commit", staged.parents[1])
        finally:
            is_done.set()
    assert [reader.result() for reader in readers] == [None] * 4


def test_a_kept_commit_resumes_after_its_companions_were_edited(tmp, source):
    write(tmp / "config.json", b"{}")
    command = ("mount", tmp, tmp / "mnt", "--output", tmp / "out")
    run(*command)
    run("commit", tmp / "mnt")
    write(tmp / "out/config.json", b"edited")
    run("unmount", tmp / "mnt", "--keep")
    run(*command)
    run("unmount", tmp / "mnt")
    assert (tmp / "out/config.json").read_bytes() == b"edited"
    assert contents(tmp / "out") == contents(source)


def test_the_companions_of_a_commit_may_be_edited(tmp, mount, source):
    write(tmp / "in/config.json", b"old")
    source.rename(tmp / "in/model.safetensors")
    point = mount(tmp / "in", "--output", tmp / "o")
    shell(
        f"rm {point}/staging/z; safetfs commit {point}; printf new | tee o/config.json o/notes", tmp
    )
    assert "nothing to commit" in run("unmount", point).stderr
    assert ((tmp / "o/config.json").read_text(), set(contents(tmp / "o"))) == ("new", {"a"})
    assert not spool_of(tmp / "o").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("ext4", 30), ("xfs", 320)])
def test_a_commit_that_cannot_fit_says_so_before_it_writes(tmp, root, kind, size):
    with disk(tmp / "small", kind, f"{size}M") as folder:
        data = bytes([1]) * (shutil.disk_usage(folder).free * 2 // 3)
        source, point = write(folder / "m", build({"a": data, "b": b"b"})), tmp / "mnt"
        run("mount", source, point, "--output", folder / "o.safetensors")
        (point / "staging/b").unlink()
        io = Path(f"/proc/{status(point)['pid']}/io")
        said = run("commit", point, code=1).stderr
        assert re.search(
            r"No space left on device: it needs [\d.]+ MB, and [\d.]+ MB are free", said
        )
        assert int(io.read_text().split()[3]) < 1_000_000
        # Blocks that are shared need no room.
        shell("cp ../tensors/b b; mv a c", cwd=point / "staging")
        run("commit", point, code=0 if kind == "xfs" else 1)
        run("unmount", point, "--discard")


@pytest.mark.slow
def test_left_over_sidecars_cost_no_syncs_and_outlast_the_source(tmp, root, mount):
    sizes = range(1, 300)
    source = write(tmp / "m.safetensors", build({f"t{size}": bytes(size) for size in sizes}))
    point = mount(source, "--output", source)
    shell("for n in t*[0-8]; do mv $n u$n; done; rm t*9", cwd=point / "staging")
    tracer = f"strace -f -o {tmp}/trace -e trace=fsync,fdatasync -p {status(point)['pid']}"
    with subprocess.Popen(tracer.split(), stderr=subprocess.PIPE) as tracing:
        assert b"attached" in tracing.stderr.readline()
        run("commit", point)
        tracing.terminate()
    assert 0 < (tmp / "trace").read_text().count("sync(") < 20
    run("unmount", point, "--keep")
    point = mount(source, "--output", source)
    for size in sizes:
        assert json.loads((point / f"staging/t{size}.json").read_text())["shape"] == [size]


def test_a_mount_that_races_a_commit_in_place_gets_the_new_file(tmp, root, mount, source):
    point = mount(source, "--output", source)
    (point / "staging/z").unlink()
    # The second mount stops after it has opened the source, and before it takes the spool.
    tracer = f"strace -f -o {tmp}/trace -P {spool_of(source)} -e inject=mkdir:delay_enter=2s:when=1"
    words = [*tracer.split(), BINARY, "mount", "-f", source, tmp / "b", "--output", source]
    with subprocess.Popen(words) as second:
        eventually(lambda: (tmp / "b").exists() and "mkdir" in (tmp / "trace").read_text())
        run("unmount", point)
        eventually(lambda: second.poll() is not None or (tmp / "b/staging").exists())
        assert sorted(os.listdir(tmp / "b/slices")) == ["a"]
        run("unmount", tmp / "b")


@pytest.mark.parametrize("name", ["m.npy", "m.BIN"])
def test_no_command_makes_a_folder_that_is_named_like_a_file(tmp, name):
    out = tmp / "outputs" / name
    out.parent.mkdir()
    write(tmp / "raw/w", b"w")
    for words in [
        ["convert", EXAMPLE, out],
        ["pack", tmp / "raw", out],
        ["create", out, tmp / "mnt"],
        ["mount", EXAMPLE, tmp / "mnt", "--output", out],
    ]:
        assert "does not write" in run(*words, code=2).stderr
        assert not list(out.parent.iterdir())
