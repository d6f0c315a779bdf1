"""Whichever system call fails, nothing staged is lost, and OUT is wholly old or wholly new."""

import os
import re
import signal
import subprocess

import pytest
from support import BINARY, eventually, has_ended, run, shell, spool_of, status
from support.edited_mount import OUTPUTS, RESULT, EditedMount, tensors_at
from support.strace import STEPS, each_step

# Left for the daemon to sync, which it then does after a failed commit.
UNSYNCED = "printf aa | dd of=moved conv=notrunc"
FAULTS = pytest.mark.parametrize("fault", ["error=EIO", "signal=KILL"])


@pytest.mark.slow
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("lasting", ["", "+"])
def test_a_fault_at_every_step_that_inspects_a_file(tmp, root, output, lasting):
    edited = EditedMount(tmp / "edited", output, again=False)
    with edited.traced("-e", "trace=statx") as log:
        run("unmount", edited.point)
    steps = list(each_step(log, tmp / "edited"))
    assert steps
    for step in steps:
        edited = EditedMount(tmp / "edited", output, again=False)
        with edited.traced("-e", "trace=statx", "-e", f"{step}{lasting}:error=EIO"):
            done = run("unmount", edited.point, code=None)
        assert done.returncode or tensors_at(edited.out) == RESULT, step
        edited.assert_recovers(was_final=True)


@pytest.mark.slow
@FAULTS
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("command", "again"), [("unmount", False), ("commit", True)])
def test_a_fault_at_every_step_of_a_commit(tmp, root, output, fault, command, again):
    edited = EditedMount(tmp / "edited", output, again)
    with edited.traced() as log:
        run(command, edited.point)
    steps = list(each_step(log, tmp / "edited"))
    assert len(steps) > 20
    edited.assert_recovers(was_final=command == "unmount")
    for step in steps:
        print(step)
        edited = EditedMount(tmp / "edited", output, again)
        shell(UNSYNCED, cwd=edited.point / "staging")
        with edited.traced("-e", f"{step}:{fault}"):
            done = run(command, edited.point, code=None)
        if done.returncode == 0:
            assert tensors_at(edited.out) == RESULT
        elif command == "commit" and fault == "error=EIO" and steps.index(step) % 2:
            run("commit", edited.point)
            assert tensors_at(edited.out) == RESULT
        edited.assert_recovers(was_final=command == "unmount")


@pytest.mark.slow
@FAULTS
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("crash", ["renameat2", "rename"], ids=["old OUT", "new OUT"])
def test_a_fault_at_every_step_of_a_resume(tmp, root, output, fault, crash):
    def crashed():
        edited = EditedMount(tmp / "edited", output, again=True)
        with edited.traced("-e", f"inject={crash}:signal=KILL"):
            run("commit", edited.point, code=1)
        eventually(lambda: has_ended(edited.pid))
        run("unmount", edited.point, "--keep")
        assert tensors_at(edited.out) == (RESULT if crash == "rename" else edited.old)
        return edited

    def resume(edited, *options):
        """Returns the steps of the start-up. With -f, they are those of the traced process."""
        tracer = ["strace", "-y", "-o", tmp / "trace", "-e", f"trace={STEPS}", *options]
        command = [*tracer, BINARY, *edited.command, "-f"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            said = ""
            while " INFO mounted " not in said and (line := daemon.stderr.readline()):
                said += line
            steps = list(each_step(tmp / "trace", tmp / "edited"))
            if " INFO mounted " in said:
                edited.pid = status(edited.point)["pid"]
                os.kill(edited.pid, signal.SIGKILL)
        assert "internal error" not in said
        edited.assert_recovers()
        return steps

    steps = resume(crashed())
    assert len(steps) > 10
    for step in steps:
        print(step)
        resume(crashed(), "-e", f"{step}:{fault}")


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_order_of_syncs_and_renames(tmp, root, output):
    edited = EditedMount(tmp / "edited", output, again=False)
    with edited.traced() as log:
        run("unmount", edited.point)
    text = (
        log.read_text().replace(str(spool_of(edited.out)), "SPOOL").replace(str(edited.out), "OUT")
    )
    text = text.replace(f"<{edited.out.parent}>", "<PARENT>")
    calls = re.findall(
        r'^(fsync|rename|unlink)\w*\(.*?[<"]((?:SPOOL|PARENT)[^>"]*).* = 0$', text, re.M
    )
    inside = ["/config.json", "/model.safetensors"] if output == "folder" else []
    assert [" ".join(call) for call in calls if "/data/" not in call[1]][: 9 + len(inside)] == [
        "fsync SPOOL",
        *(f"fsync SPOOL/output{name}" for name in [*inside, ""]),
        "fsync SPOOL/journal.next",
        "fsync SPOOL",
        "rename SPOOL/output",
        "fsync PARENT",
        "rename SPOOL/journal.next",
        "fsync SPOOL",
        "unlink SPOOL/journal",
    ]
