"""Nothing staged is lost, and OUT is wholly old or wholly new."""

import collections
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import (
    BINARY,
    EXAMPLE,
    build,
    contents,
    disk,
    eventually,
    has_ended,
    kill,
    mounts_under,
    python,
    run,
    shell,
    spool_of,
    status,
    write,
)

STEPS = "openat,mkdir,pwrite64,copy_file_range,chmod,fsync,fdatasync,/^rename,/^unlink,rmdir"
SOURCE = {"a": b"a" * 5000, "b": b"bbbb", "c": b"cccc", "gone": b"g"}
RESULT = {"moved": b"a" * 5000, "b": b"bXbb", "c": b"cccc"}
EDITS = "mv a moved; mv gone .kept; printf X | dd of=b bs=1 seek=1 conv=notrunc; sync b ."
# Left for the daemon to sync, which it then does after a failed commit.
UNSYNCED = "printf aa | dd of=moved conv=notrunc"
OUTPUTS = {"file": "out.safetensors", "in place": "in/model.safetensors", "folder": "out"}


def tensors_at(out):
    return {name: tensor[2] for name, tensor in contents(out).items()} if out.exists() else None


@contextmanager
def tracing(pid, log, calls, *options):
    """Traces a daemon's main thread, which is the one that commits."""
    command = ["strace", "-y", "-o", log, "-e", f"trace={calls}", *options, "-p", str(pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as tracer:
        assert b"attached" in tracer.stderr.readline()
        try:
            yield log
        finally:
            tracer.terminate()


class Scene:
    """A mount with edits staged. Its OUT already holds an earlier commit, if `again`."""

    def __init__(self, folder, output, again):
        shutil.rmtree(folder, ignore_errors=True)
        write(folder / "in/model.safetensors", build(SOURCE))
        write(folder / "in/config.json", b"{}")
        self.point, self.out = folder / "mnt", folder / OUTPUTS[output]
        self.command = ("mount", folder / "in", self.point, "--output", self.out)
        run(*self.command)
        if again:
            run("commit", self.point)
        shell(EDITS, cwd=self.point / "staging")
        self.old, self.pid = tensors_at(self.out), status(self.point)["pid"]

    def traced(self, *options):
        return tracing(self.pid, self.point.with_name("trace"), STEPS, *options)

    def assert_recovers(self, was_final=False):
        now = tensors_at(self.out)
        assert now in (self.old, RESULT)
        if self.out.is_dir():
            assert (self.out / "config.json").read_bytes() == b"{}"
        if not has_ended(self.pid):
            os.kill(self.pid, signal.SIGKILL)
            eventually(lambda: has_ended(self.pid))
        if was_final and now == RESULT and not (spool_of(self.out) / "journal").exists():
            return
        run(*self.command)
        staged = {name: (self.point / "staging" / name).read_bytes() for name in RESULT}
        assert staged == RESULT
        if not (was_final and now == RESULT):
            assert (self.point / "staging/.kept").read_bytes() == b"g"
        run("unmount", self.point)
        assert tensors_at(self.out) == RESULT
        assert not spool_of(self.out).exists()


def each_step(log, within):
    """`strace -e inject` terms for each traced call that is about a path `within`."""
    seen = collections.Counter()
    for call, rest in re.findall(r"^(\w+)\((.*)", log.read_text(), re.M):
        seen[call] += 1
        if str(within) in rest:
            yield f"inject={call}:when={seen[call]}"


FAULTS = pytest.mark.parametrize("fault", ["error=EIO", "signal=KILL"])


@pytest.mark.slow
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("lasting", ["", "+"])
def test_a_fault_at_every_step_that_inspects_a_file(tmp, root, output, lasting):
    scene = Scene(tmp / "scene", output, again=False)
    with scene.traced("-e", "trace=statx") as log:
        run("unmount", scene.point)
    steps = list(each_step(log, tmp / "scene"))
    assert steps
    for step in steps:
        scene = Scene(tmp / "scene", output, again=False)
        with scene.traced("-e", "trace=statx", "-e", f"{step}{lasting}:error=EIO"):
            done = run("unmount", scene.point, code=None)
        assert done.returncode or tensors_at(scene.out) == RESULT, step
        scene.assert_recovers(was_final=True)


@pytest.mark.slow
@FAULTS
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("command", "again"), [("unmount", False), ("commit", True)])
def test_a_fault_at_every_step_of_a_commit(tmp, root, output, fault, command, again):
    scene = Scene(tmp / "scene", output, again)
    with scene.traced() as log:
        run(command, scene.point)
    steps = list(each_step(log, tmp / "scene"))
    assert len(steps) > 20
    scene.assert_recovers(was_final=command == "unmount")
    for step in steps:
        print(step)
        scene = Scene(tmp / "scene", output, again)
        shell(UNSYNCED, cwd=scene.point / "staging")
        with scene.traced("-e", f"{step}:{fault}"):
            done = run(command, scene.point, code=None)
        if done.returncode == 0:
            assert tensors_at(scene.out) == RESULT
        elif command == "commit" and fault == "error=EIO" and steps.index(step) % 2:
            run("commit", scene.point)
            assert tensors_at(scene.out) == RESULT
        scene.assert_recovers(was_final=command == "unmount")


@pytest.mark.slow
@FAULTS
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("crash", ["renameat2", "rename"], ids=["old OUT", "new OUT"])
def test_a_fault_at_every_step_of_a_resume(tmp, root, output, fault, crash):
    def crashed():
        scene = Scene(tmp / "scene", output, again=True)
        with scene.traced("-e", f"inject={crash}:signal=KILL"):
            run("commit", scene.point, code=1)
        eventually(lambda: has_ended(scene.pid))
        run("unmount", scene.point, "--keep")
        assert tensors_at(scene.out) == (RESULT if crash == "rename" else scene.old)
        return scene

    def resume(scene, *options):
        """Returns the steps of the start-up. With -f, they are those of the traced process."""
        tracer = ["strace", "-y", "-o", tmp / "trace", "-e", f"trace={STEPS}", *options]
        command = [*tracer, BINARY, *scene.command, "-f"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            said = ""
            while " INFO mounted " not in said and (line := daemon.stderr.readline()):
                said += line
            steps = list(each_step(tmp / "trace", tmp / "scene"))
            if " INFO mounted " in said:
                scene.pid = status(scene.point)["pid"]
                os.kill(scene.pid, signal.SIGKILL)
        assert "internal error" not in said
        scene.assert_recovers()
        return steps

    steps = resume(crashed())
    assert len(steps) > 10
    for step in steps:
        print(step)
        resume(crashed(), "-e", f"{step}:{fault}")


@pytest.mark.parametrize("output", OUTPUTS)
def test_the_order_of_syncs_and_renames(tmp, root, output):
    scene = Scene(tmp / "scene", output, again=False)
    with scene.traced() as log:
        run("unmount", scene.point)
    text = log.read_text().replace(str(spool_of(scene.out)), "SPOOL").replace(str(scene.out), "OUT")
    text = text.replace(f"<{scene.out.parent}>", "<PARENT>")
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


def abort(point):
    connection = os.minor(point.stat().st_dev)
    script = (
        f"mount -t fusectl none {point.parent}/in; echo 1 >{point.parent}/in/{connection}/abort"
    )
    shell(f"unshare --mount sh -c '{script}'")


@pytest.mark.parametrize("ending", ["signal", "abort", "--keep"])
def test_endings_that_do_not_commit(tmp, root, ending):
    scene = Scene(tmp / "scene", "file", again=False)
    if ending == "signal":
        os.kill(scene.pid, signal.SIGTERM)
    elif ending == "abort":
        abort(scene.point)
    else:
        run("unmount", scene.point, ending)
    assert "same mount command, without --discard" in run("wait", scene.out, code=1).stderr
    assert not scene.out.exists()
    assert not mounts_under(tmp)
    scene.assert_recovers()


def test_plain_umount_and_wait(tmp):
    scene = Scene(tmp / "scene", "file", again=False)
    shell(f"touch {scene.point}/staging/stray; fusermount3 -u {scene.point}")
    assert "stray: has no dtype" in run("wait", scene.out, code=1).stderr
    assert "resumed" in run(*scene.command).stderr
    shell(f"rm {scene.point}/staging/stray; fusermount3 -u {scene.point}")
    for _ in range(2):
        assert "wrote" in run("wait", scene.out).stderr
    assert tensors_at(scene.out) == RESULT
    run("wait", tmp / "typo.safetensors", code=1)


def test_discarding(tmp):
    scene = Scene(tmp / "scene", "file", again=False)
    with open(scene.point / "index.json"):
        assert "busy" in run("unmount", "--discard", scene.point, code=1).stderr
    shell(f"fusermount3 -u {scene.point}; safetfs wait {scene.out}")
    assert tensors_at(scene.out) == RESULT

    scene = Scene(tmp / "scene", "file", again=False)
    kill(scene.point, signal.SIGKILL)
    assert "discarded the changes" in run(*scene.command, "--discard").stderr
    (scene.point / "staging/a").unlink()
    run("unmount", "--discard", scene.point)
    assert not list(scene.out.parent.glob("*out*"))


def test_a_file_that_was_open_at_a_crash_is_in_doubt(tmp):
    scene = Scene(tmp / "scene", "file", again=False)
    descriptor = os.open(scene.point / "staging/b", os.O_WRONLY)
    os.write(descriptor, b"F")
    os.fsync(descriptor)
    kill(scene.point, signal.SIGKILL)
    run(*scene.command)
    with pytest.raises(OSError, match=r"connect"):
        os.close(descriptor)
    assert "b: was open for writing" in run("unmount", scene.point, code=1).stderr
    others = ": >>b; printf Y | dd of=b bs=1 seek=3 conv=notrunc; touch -r c b; touch -a b"
    shell(f"{others}; tar cf /dev/stdout --atime-preserve b | wc", cwd=scene.point / "staging")
    assert "b: was open for writing" in run("unmount", scene.point, code=1).stderr
    shell(f"touch {scene.point}/staging/b; safetfs unmount {scene.point}")
    assert tensors_at(scene.out) == RESULT | {"b": b"FXbY"}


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


def test_what_a_power_cut_may_have_lost_is_in_doubt(tmp):
    scene = Scene(tmp / "scene", "file", again=False)
    (scene.point / "staging/c").write_bytes(b"CCCC")
    status(scene.point)
    kill(scene.point, signal.SIGKILL)
    journal = spool_of(scene.out) / "journal"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    lines = journal.read_text().replace(boot, "earlier").split("\n")[:-1]
    # Cut the journal where the file was closed but not yet synced, in the middle of a record.
    while '"unsynced":true' not in lines[-1]:
        lines.pop()
    journal.write_text("\n".join(lines) + '\n{"remove":{"na')
    run(*scene.command)
    (problem,) = status(scene.point)["pending"]["problems"]
    assert (problem["file"], "machine stopped" in problem["problem"]) == ("c", True)


def test_a_changed_source_is_not_resumed(tmp):
    scene = Scene(tmp / "scene", "file", again=False)
    (scene.point / "staging/new").write_bytes(b"precious")
    run("unmount", "--keep", scene.point)
    source = tmp / "scene/in/model.safetensors"
    shell(f"cp -p {source} {tmp}/original")
    source.write_bytes(build(SOURCE | {"a": b"A" * 5000}))
    shell(f"touch -r {tmp}/original {source}")
    assert f"{spool_of(scene.out)}/files" in run(*scene.command, code=1).stderr
    assert (spool_of(scene.out) / "files/new").read_bytes() == b"precious"
    shell(f"mv {tmp}/original {source}")
    run(*scene.command)
    assert (scene.point / "staging/new").read_bytes() == b"precious"


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_full_disk(tmp, root, output):
    with disk(tmp / "small", "ext4", "8M") as folder:
        scene = Scene(folder / "scene", output, again=False)
        shell(f"! cat /dev/zero >{folder}/filler")
        shell(f"! head -c 9M /dev/zero | cp /dev/stdin {scene.point}/staging/big")
        assert "big: had a write that failed" in run("commit", scene.point, code=1).stderr
        shell(f"rm {scene.point}/staging/big; ! cat /dev/zero >>{folder}/filler")
        for _ in range(2):
            assert "No space left" in run("unmount", scene.point, code=1).stderr
            assert tensors_at(scene.out) == scene.old
            run(*scene.command)
        run("unmount", "--keep", scene.point)
        (folder / "filler").unlink()
        scene.assert_recovers()


def test_a_forced_unmount_does_not_commit_an_open_file(tmp, root):
    scene = Scene(tmp / "scene", "file", again=False)
    descriptor = os.open(scene.point / "staging/b", os.O_WRONLY)
    os.close(os.dup(descriptor))
    os.write(descriptor, b"F")
    force_and_detach = 3
    assert ctypes.CDLL(None).umount2(bytes(scene.point), force_and_detach) == 0
    assert "open for writing" in run("wait", scene.out, code=1).stderr
    with pytest.raises(OSError, match="connect"):
        os.close(descriptor)


def test_discarding_outlasts_a_bind_mount(tmp, root):
    scene = Scene(tmp / "scene", "file", again=False)
    script = f"""
        mkdir bound; mount --bind {scene.point} bound
        timeout 3 safetfs unmount --discard {scene.point} 2>&1 || umount bound
        safetfs wait {scene.out} 2>&1
    """
    said = shell(script, cwd=tmp)
    assert ("still mounted" in said, "discarded" in said) == (True, True)
    assert not scene.out.exists()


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


def test_every_unmount_reports_in_json(tmp, mount):
    def unmounted(point, *options):
        said = json.loads(run("unmount", point, "--json", *options).stdout)
        return said["output"], [key for key in ("written", "kept", "discarded") if said[key]]

    assert unmounted(mount(EXAMPLE)) == (None, [])
    scene = Scene(tmp / "scene", "file", again=False)
    assert unmounted(scene.point, "--keep") == (str(scene.out), ["kept"])
    run(*scene.command)
    kill(scene.point, signal.SIGKILL)
    assert unmounted(scene.point, "--keep") == (None, ["kept"])
    run(*scene.command)
    assert unmounted(scene.point) == (str(scene.out), ["written"])


def test_keeping_fails_if_the_changes_cannot_be_synced(tmp, root):
    scene = Scene(tmp / "scene", "file", again=False)
    with scene.traced("-e", "inject=fdatasync:error=EIO"):
        shell("mv moved elsewhere", cwd=scene.point / "staging")
        assert "cannot sync" in run("unmount", scene.point, "--keep", code=1).stderr


def test_a_torn_journal_resumes_once_it_is_cut_as_the_hint_says(tmp):
    scene = Scene(tmp / "scene", "file", again=False)
    run("unmount", scene.point, "--keep")
    journal = spool_of(scene.out) / "journal"
    journal.write_text(journal.read_text().rstrip("\0") + '{"rem     "name":"c"}}\n"committed"\n')
    said = run(*scene.command, code=1).stderr
    assert "delete that one and those after it" in said
    shell(f"sed -i '{re.search(r'at line ([0-9]+)', said)[1]},$d' {journal}")
    scene.assert_recovers()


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


@pytest.mark.parametrize(("options", "undone"), [([], "commit"), (["--discard"], "discard")])
def test_clearing_a_dead_staging_is_no_success(tmp, options, undone):
    scene = Scene(tmp / "scene", "file", again=False)
    kill(scene.point, signal.SIGKILL)
    assert f"could not {undone}" in run("unmount", scene.point, *options, code=1).stderr
    assert not mounts_under(tmp)
    scene.assert_recovers()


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
