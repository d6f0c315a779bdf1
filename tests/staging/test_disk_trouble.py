"""Staging on a disk that is full or stuck."""

import os
import subprocess
from pathlib import Path

import pytest
from support import BINARY, EXAMPLE, build, disk, eventually, python, run, shell, status, write
from support.edited_mount import OUTPUTS, EditedMount, tensors_at


@pytest.mark.parametrize("cure", ["touch w", "cat ../tensors/w >w", "cp ../tensors/w w"])
def test_a_mapping_that_failed_to_be_written_back_stays_in_doubt(tmp, root, mount, cure):
    old = bytes([7]) * 2_000_000
    with disk(tmp / "small", "ext4", "16M") as folder:
        point = mount(write(tmp / "m", build({"w": old})), "--output", folder / "o.safetensors")
        shell(f"! cat /dev/zero >{folder}/filler")
        # Nothing tells this writer that its pages were refused.
        python(" import sys, numpy; numpy.memmap(sys.argv[1])[:] = 1", point / "staging/w")
        assert "w: had a write that failed" in run("commit", point, code=1).stderr
        (folder / "filler").unlink()
        with open(point / "staging/w", "r+b") as file:
            seen = file.read()
        assert seen != bytes([1]) * len(old)
        assert "w: had a write that failed" in run("commit", point, code=1).stderr
        shell(cure, cwd=point / "staging")
        run("unmount", point)
        assert tensors_at(folder / "o.safetensors") == {"w": seen if "touch" in cure else old}


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_full_disk(tmp, root, output):
    with disk(tmp / "small", "ext4", "8M") as folder:
        edited = EditedMount(folder / "edited", output, again=False)
        shell(f"! cat /dev/zero >{folder}/filler")
        shell(f"! head -c 9M /dev/zero | cp /dev/stdin {edited.point}/staging/big")
        assert "big: had a write that failed" in run("commit", edited.point, code=1).stderr
        shell(f"rm {edited.point}/staging/big; ! cat /dev/zero >>{folder}/filler")
        for _ in range(2):
            assert "No space left" in run("unmount", edited.point, code=1).stderr
            assert tensors_at(edited.out) == edited.old
            run(*edited.command)
        run("unmount", "--keep", edited.point)
        (folder / "filler").unlink()
        edited.assert_recovers()


@pytest.mark.parametrize("accept", ["touch w", "touch -c w"])
def test_rsync_in_place_learns_of_a_full_disk(tmp, root, mount, accept):
    """It holds a second descriptor to read, which takes the kernel's one report of the error."""
    new = write(tmp / "w", bytes([1]) * 2**20)
    with disk(tmp / "small", "ext4", "16M") as folder:
        out = folder / "o.safetensors"
        point = mount(write(tmp / "m", build({"w": bytes(2**20)})), "--output", out)
        os.utime(new, (1, 1))
        shell(f"! cat /dev/zero >{folder}/filler")
        said = shell(f"rsync -a --inplace {new} {point}/staging/w 2>&1 || echo failed")
        assert "No space left" in said
        assert said.endswith("failed\n")
        (folder / "filler").unlink()
        assert "w: had a write that failed" in run("commit", point, code=1).stderr
        shell(accept, cwd=point / "staging")
        seen = (point / "staging/w").read_bytes()
        run("unmount", point)
        assert tensors_at(out) == {"w": seen}


@pytest.mark.parametrize("busy", ["pread64", "fsync"])
def test_a_stuck_disk_or_commit_does_not_stall_listings(tmp, root, mount, busy):
    """More readers, or more writers behind a commit, than the daemon has threads."""
    names = [f"t{number}" for number in range(20)]
    source = write(tmp / "m", build(dict.fromkeys(names, bytes(5000))))
    point = mount(source, "--output", tmp / "o.safetensors")
    staged, pid = [point / "staging" / name for name in names], status(point)["pid"]
    assert all(path.exists() for path in staged)
    log = tmp / "log"
    stall = f"strace -f -o {log} -e trace={busy} -e inject={busy}:delay_enter=100s -p {pid}"
    with subprocess.Popen(stall.split(), stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            jobs, words = [], ["dd", "of=/dev/null", "iflag=direct", "status=none"]
            if busy == "fsync":
                jobs.append(subprocess.Popen([BINARY, "commit", point]))
                eventually(lambda: "fsync(" in log.read_text())
            for path in staged:
                command = ["touch", path] if busy == "fsync" else [*words, f"if={path}"]
                jobs.append(subprocess.Popen(command))
            for job in jobs:
                eventually(lambda job=job: Path(f"/proc/{job.pid}/wchan").read_text() != "0")
            assert len(shell(f"ls {point}/tensors", timeout=30).split()) == 41
        finally:
            tracer.terminate()
    assert {job.wait(60) for job in jobs} == {0}


def test_after_a_failed_write_the_size_is_what_a_commit_takes(tmp, root, mount):
    with disk(tmp / "small", "ext4", "16M") as folder:
        point = mount(EXAMPLE, "--output", folder / "o.safetensors")
        shell(f"! cat /dev/zero >{folder}/filler; ! yes | head -c 1M >{point}/staging/new")
        (folder / "filler").unlink()
        size, seen = (point / "staging/new").stat().st_size, (point / "staging/new").read_bytes()
        write(point / "staging/new.json", b'{"dtype": "U8", "shape": [%d]}' % size)
        shell(f"touch {point}/staging/new; safetfs unmount {point}")
        assert (len(seen), tensors_at(folder / "o.safetensors")["new"]) == (size, seen)
