"""The journal, and what the next mount makes of it."""

import os
import re
import signal
from pathlib import Path

import pytest
from support import build, kill, run, shell, spool_of, status, write
from support.edited_mount import RESULT, SOURCE, EditedMount, tensors_at


def test_a_file_that_was_open_at_a_crash_is_in_doubt(tmp):
    edited = EditedMount(tmp / "edited", "file", again=False)
    descriptor = os.open(edited.point / "staging/b", os.O_WRONLY)
    os.write(descriptor, b"F")
    os.fsync(descriptor)
    kill(edited.point, signal.SIGKILL)
    run(*edited.command)
    with pytest.raises(OSError, match=r"connect"):
        os.close(descriptor)
    assert "b: was open for writing" in run("unmount", edited.point, code=1).stderr
    others = ": >>b; printf Y | dd of=b bs=1 seek=3 conv=notrunc; touch -r c b; touch -a b"
    shell(f"{others}; tar cf /dev/stdout --atime-preserve b | wc", cwd=edited.point / "staging")
    assert "b: was open for writing" in run("unmount", edited.point, code=1).stderr
    shell(f"touch {edited.point}/staging/b; safetfs unmount {edited.point}")
    assert tensors_at(edited.out) == RESULT | {"b": b"FXbY"}


def test_what_a_power_cut_may_have_lost_is_in_doubt(tmp):
    edited = EditedMount(tmp / "edited", "file", again=False)
    (edited.point / "staging/c").write_bytes(b"CCCC")
    status(edited.point)
    kill(edited.point, signal.SIGKILL)
    journal = spool_of(edited.out) / "journal"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    lines = journal.read_text().replace(boot, "earlier").split("\n")[:-1]
    # Cut the journal where the file was closed but not yet synced, in the middle of a record.
    while '"unsynced":true' not in lines[-1]:
        lines.pop()
    journal.write_text("\n".join(lines) + '\n{"remove":{"na')
    run(*edited.command)
    (problem,) = status(edited.point)["pending"]["problems"]
    assert (problem["file"], "machine stopped" in problem["problem"]) == ("c", True)


def test_a_changed_source_is_not_resumed(tmp):
    edited = EditedMount(tmp / "edited", "file", again=False)
    (edited.point / "staging/new").write_bytes(b"precious")
    run("unmount", "--keep", edited.point)
    source = tmp / "edited/in/model.safetensors"
    shell(f"cp -p {source} {tmp}/original")
    source.write_bytes(build(SOURCE | {"a": b"A" * 5000}))
    shell(f"touch -r {tmp}/original {source}")
    assert f"{spool_of(edited.out)}/files" in run(*edited.command, code=1).stderr
    assert (spool_of(edited.out) / "files/new").read_bytes() == b"precious"
    shell(f"mv {tmp}/original {source}")
    run(*edited.command)
    assert (edited.point / "staging/new").read_bytes() == b"precious"


def test_the_journal_grows_no_faster_than_scattered_edits(tmp, mount):
    expected, out = bytearray(400 * 8192), tmp / "o.safetensors"
    source, sizes = write(tmp / "m", build({"w": bytes(expected)})), []
    for half in (0, 1):
        point = mount(source, "--output", out)
        for offset in range(half * len(expected) // 2, (half + 1) * len(expected) // 2, 8192):
            with open(point / "staging/w", "r+b") as file:
                os.pwrite(file.fileno(), b"x", offset)
            expected[offset] = ord("x")
        run("unmount", point, "--keep")
        sizes.append(len((spool_of(out) / "journal").read_bytes().rstrip(b"\0")))
    assert sizes[1] < 2.5 * sizes[0]
    run("unmount", mount(source, "--output", out))
    assert tensors_at(out) == {"w": expected}


def test_a_torn_journal_resumes_once_it_is_cut_as_the_hint_says(tmp):
    edited = EditedMount(tmp / "edited", "file", again=False)
    run("unmount", edited.point, "--keep")
    journal = spool_of(edited.out) / "journal"
    journal.write_text(journal.read_text().rstrip("\0") + '{"rem     "name":"c"}}\n"committed"\n')
    said = run(*edited.command, code=1).stderr
    assert "delete that one and those after it" in said
    shell(f"sed -i '{re.search(r'at line ([0-9]+)', said)[1]},$d' {journal}")
    edited.assert_recovers()
