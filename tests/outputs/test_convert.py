"""Where `convert` writes, and what a fault leaves."""

import json
import math
import os
import shutil
import signal
import struct
import subprocess

import pytest
from safetensors import deserialize
from support import (
    BINARY,
    EXAMPLE,
    build,
    contents,
    disk,
    entry,
    eventually,
    frame,
    index_of,
    metadata_of,
    run,
    shell,
    spool_of,
    write,
)
from support.in_place import FOUR, HOMES, INDEX, OLD, ONE, THREE, TWO, identities, loaded, model
from support.strace import STEPS, each_step, killed

# Made twice, this edit would show.
PREFIX = ("--rename", "^", "x.")
PREFIXED = {f"x.{name}": data for name, data in OLD.items()}


def test_a_folder_keeps_its_shards_and_companions(tmp):
    source, out = model(tmp / "in"), tmp / "out"
    report = json.loads(run("convert", source, out, *PREFIX, "--drop=x.a", "--json").stdout)
    assert sorted(os.listdir(out)) == ["config.json", ONE, TWO, THREE, FOUR, INDEX]
    assert loaded(out) == {name: data for name, data in PREFIXED.items() if name != "x.a"}
    assert set(contents(out / TWO)) == {"x.c", "x.d"}
    assert (report["written"], report["tensors"], report["changes"]["removed"]) == (True, 5, ["a"])
    sizes = {str(path): path.stat().st_size for path in out.iterdir()}
    assert {file["path"]: file["nbytes"] for file in report["files"]} == sizes
    assert sorted(os.listdir(tmp)) == ["in", "out"]


def test_with_no_edits_it_merges_reshards_and_repairs(tmp, mount):
    source = model(tmp / "in")
    run("convert", source, tmp / "one.safetensors")
    run("convert", tmp / "one.safetensors", tmp / "two", "--max-shard-size", "12B")
    assert len(list((tmp / "two").glob("one-*-of-00002.safetensors"))) == 2
    run("convert", mount(tmp / "two"), source / "in.sft", "--drop=a", "--force")
    assert contents(tmp / "two") == contents(source)
    assert len(contents(source / "in.sft")) == 5
    faulty = write(tmp / "gap.safetensors", frame({"w": entry("u8", [2], 1, 3)}, b"-ab--"))
    run("convert", faulty, faulty)
    assert contents(faulty) == {"w": ("U8", [2], b"ab")}


def test_a_folder_is_repaired_in_place_and_a_sound_one_left_alone(tmp):
    folder = model(tmp / "in")
    before = identities(folder)
    assert "nothing to" in run("convert", folder, folder).stderr
    assert identities(folder) == before
    write(folder / TWO, (folder / TWO).read_bytes() + b"trailing")
    write(folder / INDEX, index_of(**HOMES, absent=ONE))
    damaged = identities(folder)
    assert 'in no shard: "absent"' in run("convert", folder, folder, code=1).stderr
    assert identities(folder) == damaged
    run("convert", folder, folder, "--drop", "absent")
    run("check", folder)
    assert (loaded(folder), identities(folder)[ONE]) == (OLD, before[ONE])


def test_in_place_only_the_shards_that_change_are_written(tmp):
    folder = model(tmp / "in")
    before = identities(folder)
    run("convert", folder, folder, "--rename", "^c$", "z", "--drop", "e")
    after = identities(folder)
    assert {name for name in before if before[name] != after.get(name)} == {TWO, THREE, INDEX}
    assert loaded(folder) == {"z": OLD["c"]} | {name: OLD[name] for name in "abdf"}
    assert set(after) == set(before) - {THREE}


@pytest.mark.parametrize("has_index", [True, False])
def test_resharding_in_place(tmp, has_index):
    folder = model(tmp / "in", has_index=has_index)
    shell("chmod 600 *.safetensors", folder)
    for size, count in [("6B", 6), ("8B", 3), ("9B", 3), ("1KB", 1), ("1KB", 1), ("12B", 2)]:
        run("convert", folder, folder, "--max-shard-size", size)
        files = list(folder.glob("*.safetensors"))
        assert (loaded(folder), len(files), (folder / INDEX).exists()) == (OLD, count, count > 1)
        assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
        assert all(metadata_of(file) == {"format": "pt"} for file in files)
        assert len(os.listdir(folder)) == len(["config.json", ".git"]) + count + (count > 1)


def test_resharding_replaces_no_other_file(tmp):
    folder = model(tmp / "in")
    other = write(folder / "model.safetensors", build({"other": b"o"}))
    said = run("convert", folder / INDEX, folder, "--max-shard-size=1GB", code=1).stderr
    assert "not one of the source's" in said
    assert (list(contents(other)), loaded(folder)) == (["other"], OLD)


@pytest.mark.parametrize("out", ["out", "out.safetensors", "in"])
def test_a_dry_run_foretells_the_real_one(tmp, out):
    source = model(tmp / "in")
    command = ("convert", source, tmp / out, "--rename", "^c$", "z", "--set-metadata", "k=v")
    before = identities(tmp)
    said = run(*command, "--dry-run").stdout
    foretold = json.loads(run(*command, "--dry-run", "--json").stdout)
    assert (identities(tmp), os.listdir(tmp)) == (before, ["in"])
    assert said.startswith("renamed  c -> z\nchanged  the metadata\nwrite ")
    assert (foretold["written"], foretold["dry_run"]) == (False, True)
    run(*command)
    sizes = [os.path.getsize(file["path"]) for file in foretold["files"]]
    assert sizes == [file["nbytes"] for file in foretold["files"]]
    assert sum(sizes) == foretold["room"]["needed"]


@pytest.mark.parametrize(
    "out", ["m.pt", "m.PTH", "m.bin", "m.ckpt", "m.npz", "gs://b/m.safetensors"]
)
def test_reserved_outputs(tmp, out):
    run("convert", EXAMPLE, out, code=2, cwd=tmp)
    assert os.listdir(tmp) == []


@pytest.mark.parametrize("out", ["in", "in/model.safetensors", "other.safetensors"])
def test_staged_changes_are_never_spoilt(tmp, out):
    write(tmp / "in/model.safetensors", build(OLD))
    command = ("mount", tmp / "in", tmp / "mnt", "--output", tmp / out)
    run(*command)
    shell("rm staging/a", tmp / "mnt")
    assert "another safetfs" in run("convert", tmp / "in", tmp / out, *PREFIX, code=1).stderr
    run("unmount", tmp / "mnt", "--keep")
    assert "not committed" in run("convert", tmp / "in", tmp / out, *PREFIX, code=1).stderr
    run(*command)
    run("unmount", tmp / "mnt")
    assert set(contents(tmp / out)) == set(OLD) - {"a"}


@pytest.mark.parametrize(
    ("source", "staged", "converted"),
    [
        ("in", "in", "in/model.safetensors"),
        ("in/model.safetensors", "in/model.safetensors", "in"),
        ("in", "out", "out"),
    ],
)
def test_staged_changes_are_found_under_another_name_for_the_output(tmp, source, staged, converted):
    write(tmp / "in/model.safetensors", build(OLD))
    command = ("mount", tmp / source, tmp / "mnt", "--output", tmp / staged)
    run(*command)
    shell("rm staging/a; safetfs commit .; rm staging/b", tmp / "mnt")
    attempts = [("convert", tmp / converted, tmp / converted, *PREFIX, *n) for n in ([], ["-n"])]
    assert all("another safetfs" in run(*words, code=1).stderr for words in attempts)
    run("unmount", tmp / "mnt", "--keep")
    assert all("not committed" in run(*words, code=1).stderr for words in attempts)
    run(*command)
    run("unmount", tmp / "mnt")
    assert set(contents(tmp / staged)) == set(OLD) - {"a", "b"}


def test_the_last_shard_is_not_taken_for_a_forgotten_output(tmp):
    folder = model(tmp / "in")
    for shards in ([ONE, TWO, THREE, FOUR], [ONE, TWO]):
        said = run("convert", *shards, *PREFIX, "--force", cwd=folder, code=1).stderr
        assert "the last path is the output" in said
    assert loaded(folder) == OLD


@pytest.mark.parametrize("out", ["in", "in/model.safetensors"])
def test_an_overflow_in_place_has_to_be_allowed(tmp, out):
    file = write(tmp / "in/model.safetensors", build({"w": ("F32", [1], struct.pack("<f", 1e5))}))
    command, before = ("convert", tmp / out, tmp / out, "--cast=f16"), file.read_bytes()
    for options in ([], ["--force"], ["--allow=mismatch"]):
        assert '"w" would become infinite' in run(*command, *options, code=1).stderr
        assert (file.read_bytes(), os.listdir(file.parent)) == (before, [file.name])
    run(*command, "--allow=non-finite")
    assert contents(file) == {"w": ("F16", [1], struct.pack("<e", math.inf))}


@pytest.mark.parametrize("out", ["in", "out"])
def test_metadata_reaches_every_shard_and_outlives_its_own(tmp, out):
    own = [{"format": "pt", "license": "mit", "note": "first"}, None, {"license": "gpl"}]
    names = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    for name, tensor, metadata in zip(names, "abc", own, strict=True):
        write(tmp / "in" / name, build({tensor: b"x"}, metadata))
    write(tmp / "in" / INDEX, index_of(**dict(zip("abc", names, strict=True))))
    edits = ("--set-metadata=format=pt", "--set-metadata=license=mit", "--drop=a")
    run("convert", tmp / "in", tmp / out, *edits)
    found = [metadata_of(file) for file in sorted((tmp / out).glob("*.safetensors"))]
    assert found == [own[0], {"format": "pt", "license": "mit"}]


def test_the_record_is_kept_until_the_source_is_closed_and_the_result_printed(tmp):
    file = write(tmp / "m.safetensors", build(OLD))
    tracer = ["strace", "-y", "-o", tmp / "log", "-e", "trace=close,write,unlink,unlinkat"]
    run("convert", file, file, *PREFIX, prefix=tracer)
    log = (tmp / "log").read_text()
    assert log.rindex(f"{file}>(deleted)") < log.index('"wrote ') < log.rindex("journal.next")
    killed("convert", file, file, *PREFIX, at=1, call="write")
    assert "interrupted run" in run("convert", file, file, *PREFIX, "--dry-run").stderr
    assert "not made again" in run("convert", file, file, *PREFIX).stderr
    assert tensors_of(file) == {f"x.{name}": data for name, data in PREFIXED.items()}


def test_too_little_room_is_found_before_writing(tmp, root):
    source = write(tmp / "in.safetensors", build({"w": bytes(30 << 20)}))
    with disk(tmp / "small", "ext4", "16M") as small:
        command = ("convert", source, small / "out")
        assert "free at least" in run(*command, code=1).stderr
        assert "free at least" in run(*command, "--dry-run").stderr
        said = run(*command, "--unset-metadata=k", code=1).stderr
        assert "2 mistakes" in said
        assert os.listdir(small) == ["lost+found"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_it_leaves_nothing_that_the_next_run_does_not_remove(tmp, how):
    size, out = 4 << 30, tmp / "out.safetensors"
    source = write(tmp / "in.safetensors", frame({"w": entry("F32", [size // 4], 0, size)}))
    os.truncate(source, source.stat().st_size + size)
    with subprocess.Popen([BINARY, "convert", source, out, "--cast=bf16"]) as process:
        eventually((spool_of(out) / "output").exists)
        process.send_signal(how)
    assert process.returncode != 0
    assert (out.exists(), spool_of(out).exists()) == (False, how == signal.SIGKILL)
    run("convert", EXAMPLE, out)
    assert sorted(os.listdir(tmp)) == ["in.safetensors", "out.safetensors"]


def tensors_of(out):
    if out.is_dir():
        return loaded(out)
    return {name: bytes(tensor["data"]) for name, tensor in deserialize(out.read_bytes())}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["signal=KILL", "error=ENOSPC"])
@pytest.mark.parametrize("case", ["file", "folder", "resharded"])
def test_a_fault_at_every_step_in_place(tmp, case, fault):
    folder, log = tmp / "model", tmp / "log"
    out = folder / "one.safetensors" if case == "file" else folder
    command = ["convert", out, out, *PREFIX, *["--max-shard-size=12B"] * (case == "resharded")]

    def attempt(*options):
        shutil.rmtree(folder, ignore_errors=True)
        write(out, build(OLD)) if case == "file" else model(folder)
        tracer = ["strace", "-y", "-o", log, "-e", f"trace={STEPS}", *options]
        return run(*command, prefix=tracer, code=None)

    attempt()
    listing = sorted(os.listdir(folder))
    calls = [line for line in log.read_text().splitlines() if str(folder) in line]
    # Once its record is removed the work is done, and a second run is a second edit.
    end = max(n for n, call in enumerate(calls) if call.startswith("unlink") and "journal" in call)
    pairs = list(zip(each_step(log, folder), calls, strict=True))[: end + 1]
    steps = [step for step, call in pairs if "O_RDONLY" not in call]
    assert len(steps) > 10
    for step in steps:
        print(step)
        done = attempt("-e", f"{step}:{fault}")
        assert tensors_of(out) in ([PREFIXED] if done.returncode == 0 else [OLD, PREFIXED])
        if done.returncode:
            run(*command)
            assert (tensors_of(out), sorted(os.listdir(folder))) == (PREFIXED, listing)
