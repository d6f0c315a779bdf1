"""Real file systems that lose their cache. src/staging/tests has thousands of simulated cuts."""

import fcntl
import os
import signal
import struct
import subprocess
from pathlib import Path

import pytest
from support import (
    build,
    contents,
    disk,
    eventually,
    has_ended,
    run,
    shell,
    spool_of,
    status,
    write,
)

pytestmark = pytest.mark.slow

SIZE = 1 << 20
OLD, NEW = b"B" * SIZE, b"C" * SIZE
#: FS_IOC_SHUTDOWN, and its flags to store the file system's own log first, or not to.
SHUTDOWN, WITH_LOG, WITHOUT_LOG = 0x8004587D, 1, 2


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def cut_power(folder, pid, how):
    """Stops the file system in an image of ours, and mounts what had reached that."""
    assert folder.is_mount()
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.ioctl(descriptor, SHUTDOWN, struct.pack("I", how))
    os.close(descriptor)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    eventually(lambda: subprocess.run(["umount", folder], capture_output=True).returncode == 0)
    shell(f"mount -o loop {folder}.img {folder}")


def truncate_by_path(path, spool):
    os.truncate(path, 0)
    with open(path, "ab") as file:
        file.write(NEW)


def truncate_and_write_back(path, spool):
    """The kernel may store the data file at any time, and so before the journal."""
    os.truncate(path, 0)
    descriptor = os.open(path, os.O_WRONLY)
    os.pwrite(descriptor, NEW[-4096:], SIZE - 4096)
    os.close(os.dup(descriptor))
    for data in (spool / "data").iterdir():
        sync(data)
    os.pwrite(descriptor, NEW, 0)
    os.close(descriptor)


def overwrite_and_store_the_journal(path, spool):
    path.write_bytes(NEW)
    status(path.parents[1])
    sync(spool / "journal")


@pytest.mark.parametrize("has_rebooted", [True, False], ids=["power cut", "disk drops out"])
@pytest.mark.parametrize(("kind", "how"), [("xfs", WITH_LOG), ("ext4", WITHOUT_LOG)])
@pytest.mark.parametrize(
    "change", [truncate_by_path, truncate_and_write_back, overwrite_and_store_the_journal]
)
def test_a_synced_file_comes_back_old_new_or_named(tmp, root, change, kind, how, has_rebooted):
    source, point = write(tmp / "m", build({"a": bytes(SIZE)})), tmp / "mnt"
    with disk(tmp / "disk", kind, "320M") as folder:
        out = folder / "o.safetensors"
        run("mount", source, point, "--output", out)
        (point / "staging/a").write_bytes(OLD)
        pid = status(point)["pid"]
        sync(point / "staging")
        change(point / "staging/a", spool_of(out))
        cut_power(folder, pid, how)
        if has_rebooted:
            journal = spool_of(out) / "journal"
            boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
            journal.write_bytes(journal.read_bytes().replace(boot, b"earlier"))
        run("mount", source, point, "--output", out)
        done = run("unmount", point, code=None)
        if done.returncode:
            assert "\n  a: " in done.stderr
            run("unmount", point, "--discard")
        else:
            assert {OLD: "old", NEW: "new"}.get(contents(out)["a"][2]) in ("old", "new")
