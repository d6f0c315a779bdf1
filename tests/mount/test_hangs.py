"""What still answers when the source, the spool's disk or the daemon has stalled."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import (
    BINARY,
    EXAMPLE,
    build,
    bytes_read,
    contents,
    entry,
    eventually,
    frame,
    has_ended,
    mounts_under,
    python,
    run,
    shell,
    status,
    write,
)
from support.stopping import stopped

pytestmark = pytest.mark.slow

# More than the daemon has threads, and than the kernel's usual 16 background requests.
CROWD = 24
TENSORS = {f"t{number}": bytes([number]) * 3000 for number in range(CROWD)}
# For what would otherwise never end. The commands promise 3 seconds.
DEADLINE = 15


class Disk:
    """A folder behind bindfs, which stalls for as long as bindfs is stopped."""

    def __init__(self, tmp):
        self.real, self.path, self.jobs = tmp / "real", tmp / "disk", []
        self.source = self.path / write(self.real / "m", build(TENSORS)).name
        self.path.mkdir()
        options = "attr_timeout=0,entry_timeout=0"
        self.server = subprocess.Popen(["bindfs", "-f", "-o", options, self.real, self.path])
        eventually(self.source.exists)

    def stalled(self):
        return stopped(self.server.pid)

    def start(self, *command, **options):
        """A process that is to get stuck."""
        self.jobs.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
        return self.jobs[-1]

    def close(self):
        for job in self.jobs:
            job.kill()
            job.wait(DEADLINE)
        shell(f"fusermount3 -uz {self.path}")
        self.server.kill()
        self.server.wait()


@pytest.fixture
def disk(tmp):
    disk = Disk(tmp)
    yield disk
    for point in mounts_under(tmp):
        run("unmount", "--keep", point, code=None)
    disk.close()


def answer(*command, code=0):
    """Unlike `subprocess.run`, this does not wait for a process that cannot be killed."""
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        said, _ = job.communicate(timeout=DEADLINE)
    finally:
        job.kill()
    assert job.returncode == code, said
    return said


def await_stuck(*jobs):
    def is_stuck(job):
        place = Path(f"/proc/{job.pid}/wchan").read_text()
        return any(word in place for word in ("fuse", "request_wait", "folio", "page"))

    # Twice, since a request that is about to be answered looks the same.
    for _ in range(2):
        time.sleep(0.1)
        eventually(lambda: all(map(is_stuck, jobs)))


def assert_killable(*jobs, number=signal.SIGKILL):
    for job in jobs:
        job.send_signal(number)
    assert {job.wait(DEADLINE) for job in jobs} == {-number}


def staged(mount, source, out):
    point = mount(source, "--output", out)
    (point / "staging/t0").rename(point / "staging/moved")
    return point


def assert_resumes(mount, source, out):
    assert not out.exists()
    run("unmount", mount(source, "--output", out))
    assert set(contents(out)) == set(TENSORS) - {"t0"} | {"moved"}


@pytest.mark.parametrize("stuck_in", ["open", "read", "direct read", "staged read", "scan"])
def test_a_stalled_source_holds_up_only_its_readers(tmp, disk, mount, stuck_in):
    point = staged(mount, disk.source, tmp / "o.safetensors")
    form = {"staged read": "staging/{}", "scan": "slices/{}/all.png"}.get(stuck_in, "tensors/{}")
    paths = [point / form.format(name) for name in list(TENSORS)[1:]]
    flags = os.O_DIRECT if stuck_in == "direct read" else 0
    files = [] if stuck_in == "open" else [os.open(path, flags) for path in paths]
    with disk.stalled():
        readers = [disk.start("dd", "bs=4096", stdin=file) for file in files]
        readers = readers or [disk.start("cat", path) for path in paths]
        for file in files:
            os.close(file)
        await_stuck(*readers)
        assert "moved" in answer("ls", "-l", point / "tensors", point / "staging")
        answer("df", point)
        names = ["index.json", "tensors/t1.json", "slices/t1/:2.json", "staging/t1.json"]
        answer("cat", *(point / name for name in names))
        assert "serving" in answer(BINARY, "status", point)
        assert "is busy" in answer(BINARY, "unmount", "--keep", point, code=1)
        assert_killable(*readers)
        assert "kept the changes" in answer(BINARY, "unmount", "--keep", point)
    assert_resumes(mount, disk.source, tmp / "o.safetensors")


HANDLER = """if True:
    import ctypes, mmap, signal, sys
    signal.signal(signal.SIGUSR1, lambda *_: None)
    if sys.argv[1] == "read":
        buffer = ctypes.create_string_buffer(8)
        sys.exit(ctypes.CDLL(None).read(0, buffer, 8) != 8)
    mapped = mmap.mmap(0, 0, mmap.MAP_PRIVATE)
    mapped.madvise(mmap.MADV_RANDOM)
    mapped[0]
"""


@pytest.mark.parametrize(
    ("how", "name"),
    [("read", "tensors/t1"), ("fault", "tensors/t1"), ("fault", "slices/t1/all.png")],
)
def test_only_a_fatal_signal_ends_a_wait_even_if_it_is_not_the_first(disk, mount, how, name):
    point = mount(disk.source, "--direct-io")
    with (
        open(point / name) as one,
        open(point / name.replace("t1", "t2")) as other,
        disk.stalled(),
    ):
        jobs = [disk.start(sys.executable, "-c", HANDLER, how, stdin=f) for f in (one, other)]
        await_stuck(*jobs)
        for job in jobs:
            job.send_signal(signal.SIGUSR1)
        await_stuck(*jobs)
        assert_killable(jobs[0], number=signal.SIGTERM)
    assert jobs[1].wait(DEADLINE) == 0


def test_a_reader_that_the_daemon_cannot_see_can_be_killed(tmp, root, disk):
    command = ["unshare", "--pid", "--kill-child", BINARY, "mount", "-f", disk.source, tmp / "m"]
    disk.start(*command)
    eventually((tmp / "m/tensors").exists)
    with disk.stalled():
        reader = disk.start("cat", tmp / "m/tensors/t1")
        await_stuck(reader)
        assert_killable(reader)


def test_status_asks_all_mounts_at_once_and_says_what_it_lacks(tmp, disk, mount):
    stalled = [staged(mount, disk.source, tmp / f"o{number}.safetensors") for number in range(8)]
    healthy = staged(mount, disk.real / "m", tmp / "o.safetensors")
    with disk.stalled():
        reports = json.loads(answer(BINARY, "status", "--json"))["mounts"]
        assert "may have stalled" in answer(BINARY, "status", stalled[0])
    reports = {Path(report["mount"]): report for report in reports}
    assert reports[healthy]["pending"]["renamed"] == {"t0": "moved"}
    for report in map(reports.get, stalled):
        assert (report["state"], report["tensors"], report["pending"]) == ("serving", CROWD, None)
        assert "no progress" in report["pending_error"]


def test_status_waits_for_a_daemon_that_is_slow_but_working(tmp, root):
    shards = [write(tmp / f"in/{name}.safetensors", build({name: b"x"})) for name in TENSORS]
    run("mount", *shards, tmp / "m", "--output", tmp / "o.safetensors")
    pid = status(tmp / "m")["pid"]
    slow = f"strace -f -o /dev/null -e trace=statx -e inject=statx:delay_enter=200ms -p {pid}"
    with subprocess.Popen(slow.split(), stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            assert status(tmp / "m")["pending"]["problems"] == []
        finally:
            tracer.terminate()


@pytest.mark.parametrize("ending", ["--keep", "signal", "signal after umount"])
def test_a_stuck_commit_is_given_up(tmp, disk, mount, ending):
    out = tmp / "o.safetensors"
    point = staged(mount, disk.source, out)
    pid = status(point)["pid"]
    with disk.stalled():
        if ending == "signal after umount":
            answer("fusermount3", "-u", point)
        else:
            commit = disk.start(BINARY, "commit", point)
        await_stuck(SimpleNamespace(pid=pid))
        if ending == "--keep":
            writers = [disk.start("touch", point / "staging" / name) for name in ("t1", "t2", "t3")]
            await_stuck(*writers)
            assert_killable(*writers)
            assert "kept the changes" in answer(BINARY, "unmount", "--keep", point)
        else:
            os.kill(pid, signal.SIGTERM)
        assert "changes are kept" in answer(BINARY, "wait", out, code=1)
        assert ending == "signal after umount" or commit.wait(DEADLINE) == 1
        assert not mounts_under(tmp)
    assert_resumes(mount, disk.source, out)


def test_a_truncation_that_waits_for_read_ahead_holds_up_nothing(tmp, disk, mount):
    point = staged(mount, disk.source, tmp / "o.safetensors")
    with disk.stalled():
        reader = disk.start("cat", point / "staging/t1")
        await_stuck(reader)
        assert_killable(reader)
        for _ in range(2):
            writer = disk.start("truncate", "--size=0", point / "staging/t1")
            await_stuck(writer)
            assert "t1" in answer("ls", "-l", point / "staging")
            assert_killable(writer)
        writer = disk.start("truncate", "--size=10", point / "staging/t1")
        await_stuck(writer)
    assert writer.wait(DEADLINE) == 0
    assert (point / "staging/t1").read_bytes() == TENSORS["t1"][:10]


def test_a_signal_frees_a_truncation_that_waits_for_read_ahead(tmp, disk, mount):
    out = tmp / "o.safetensors"
    point = staged(mount, disk.source, out)
    pid = status(point)["pid"]
    with disk.stalled():
        reader = disk.start("cat", point / "staging/t1")
        await_stuck(reader)
        assert_killable(reader)
        writer = disk.start("truncate", "--size=0", point / "staging/t1")
        await_stuck(writer)
        os.kill(pid, signal.SIGTERM)
        writer.wait(DEADLINE)
        assert "changes are kept" in answer(BINARY, "wait", out, code=1)
        assert not mounts_under(tmp)
    assert (mount(disk.source, "--output", out) / "staging/moved").read_bytes() == TENSORS["t0"]


@pytest.fixture
def unclosable(tmp, disk, mount):
    """A source and its server. Unlike bindfs it hears of each close, so stopping it stops exits."""
    point = mount(disk.real / "m", "--output", tmp / "inner.safetensors")
    return next((point / "model").iterdir()), status(point)["pid"]


def test_a_daemon_that_cannot_exit_frees_its_readers(disk, mount, unclosable):
    source, server = unclosable
    point = mount(source)
    pid = status(point)["pid"]
    # Reading the header has cached the first tensors, whose readers would not get stuck.
    with open(source, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with stopped(server):
        readers = [disk.start("cat", point / "tensors" / name) for name in TENSORS]
        await_stuck(*readers)
        os.kill(pid, signal.SIGTERM)
        assert {reader.wait(DEADLINE) for reader in readers} == {1}
        assert not mounts_under(point)
        assert not has_ended(pid)
    eventually(lambda: has_ended(pid))


def test_python_leaves_a_mount_whose_daemon_cannot_exit(tmp, unclosable):
    source, server = unclosable
    script = f"""if True:
        import os, safetfs, signal
        with safetfs.mount("{source}", "{tmp}/o.safetensors", mount_point="{tmp}/m") as root:
            (root / "staging/t0").unlink()
            os.kill({server}, signal.SIGSTOP)
            raise KeyError
    """
    try:
        assert "are kept" in answer(sys.executable, "-c", script, code=1)
    finally:
        os.kill(server, signal.SIGCONT)
    assert not mounts_under(tmp / "m")


def test_a_stalled_spool_holds_up_only_its_writers(tmp, disk, mount):
    source, out = disk.real / "m", disk.path / "o.safetensors"
    point = staged(mount, source, out)
    pid = status(point)["pid"]
    with disk.stalled():
        jobs = [disk.start("df", point) for _ in range(CROWD)]
        await_stuck(*jobs)
        answer("ls", "-l", point / "staging")
        answer("cmp", point / "tensors/t1", point / "staging/t1")
        assert "may have stalled" in answer(BINARY, "status", point)
        assert_killable(*jobs)
        assert "may not be on the disk" in answer(BINARY, "unmount", "--keep", point, code=1)
        assert not mounts_under(tmp)
    eventually(lambda: has_ended(pid))
    assert_resumes(mount, source, out)


def test_a_stalled_mount_point_holds_up_no_command_or_signal(tmp, disk, mount):
    source, out, point = disk.real / "m", tmp / "o.safetensors", disk.path / "point"
    run("mount", source, point, "--output", out)
    run("mount", source, disk.path / "plain")
    (point / "staging/t0").rename(point / "staging/moved")
    (tmp / "link").symlink_to(point)
    pid = status(point)["pid"]
    with disk.stalled():
        assert "no reply" in answer(BINARY, "status", point)
        assert "does not answer" in answer(BINARY, "status", tmp / "link", code=1)
        for path in (point, tmp / "link", disk.path / "plain"):
            assert "does not answer" in answer(BINARY, "unmount", "--keep", path, code=1)
        os.kill(pid, signal.SIGTERM)
        assert "changes are kept" in answer(BINARY, "wait", out, code=1)
        eventually(lambda: has_ended(pid))
    assert "cleared a dead mount" in answer(BINARY, "unmount", "--keep", point)
    assert_resumes(mount, source, out)


def test_an_unmount_that_was_given_up_on_cannot_commit_later(tmp, root, mount):
    source, out = write(tmp / "m", build(TENSORS)), tmp / "o.safetensors"
    point = staged(mount, source, out)
    pause = ["strace", "-f", "-o", "/dev/null", "-e", "inject=umount2:error=EIO:delay_enter=5s"]
    assert "does not answer" in answer(*pause, BINARY, "unmount", "--keep", point, code=1)
    answer("fusermount3", "-u", point)
    run("wait", out, code=1)
    assert_resumes(mount, source, out)


def test_a_stalled_log_holds_up_nothing(disk, mount):
    point = mount(disk.real / "m", "--log", disk.path / "log")
    with disk.stalled():
        said = answer("ls", *(point / "slices" / name / "nonsense" for name in TENSORS), code=2)
        assert said.count("nonsense") == CROWD


def test_a_stopped_daemon_is_not_left_to_commit(tmp, mount):
    source, out = write(tmp / "m", build(TENSORS)), tmp / "o.safetensors"
    point, plain = staged(mount, source, out), mount(source)
    with stopped(status(point)["pid"]):
        assert "it stays mounted" in answer(BINARY, "unmount", "--keep", point, code=1)
    with open(plain / "index.json"), stopped(status(plain)["pid"]):
        assert "is busy" in answer(BINARY, "unmount", "--keep", plain, code=1)
    run("unmount", "--keep", point)
    assert_resumes(mount, source, out)


def test_keeping_outlasts_a_command_that_is_killed_as_it_unmounts(tmp, root, mount):
    source, out = write(tmp / "m", build(TENSORS)), tmp / "o.safetensors"
    point = staged(mount, source, out)
    # A copy of the mount in another namespace keeps the daemon from hearing of it in time.
    holder = subprocess.Popen(["unshare", "--mount", "--propagation=private", "sleep", "100"])
    try:
        eventually(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        pause = ["strace", "-o", "/dev/null", "-e", "inject=umount2:delay_exit=100s"]
        with subprocess.Popen([*pause, BINARY, "unmount", "--keep", point]) as tracer:
            eventually(lambda: not mounts_under(tmp))
            command = int(shell(f"pgrep -P {tracer.pid}"))
            os.kill(command, signal.SIGKILL)
            tracer.kill()
        eventually(lambda: has_ended(command))
    finally:
        holder.kill()
        holder.wait()
    run("wait", out, code=1)
    assert_resumes(mount, source, out)


def test_an_idle_daemon_behind_a_bind_mount_shows_no_progress(tmp, root, mount):
    source, out = write(tmp / "m", build(TENSORS)), tmp / "o.safetensors"
    point = staged(mount, source, out)
    name = json.loads((point / ".safetfs").read_text())["staging"]["socket"]
    shell(f"sync {point}/staging; mkdir copy; mount --bind {point} copy", cwd=tmp)
    with socket.socket(socket.AF_UNIX) as follower:
        follower.connect(f"\0{name}")
        follower.sendall(b'"follow"\n')
        assert "bind mount" in answer(BINARY, "unmount", "--keep", point, code=1)
        # That outlasted one periodic sync. Each heartbeat would have made the command wait longer.
        assert follower.recv(4096) == b'{"Ok":null}\n'
    answer("umount", tmp / "copy")
    run("wait", out, code=1)
    assert_resumes(mount, source, out)


def test_an_unmount_outwaits_a_passing_look(tmp, root, mount):
    point = mount(EXAMPLE)
    busy = ["strace", "-o", "/dev/null", "-e", "inject=umount2:error=EBUSY:when=1..2"]
    run("unmount", point, prefix=busy)
    assert not mounts_under(tmp)


@pytest.mark.parametrize("view", ["all.stats.json", "all.png"])
def test_a_timer_does_not_restart_a_scan(tmp, mount, view):
    size = 200 << 20
    with open(write(tmp / "m", frame({"w": entry("F32", [size // 4], 0, size)})), "ab") as file:
        file.truncate(file.tell() + size)
    point = mount(tmp / "m")
    script = """
        import signal, sys
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        print(open(sys.argv[1], "rb").read().hex())
        signal.setitimer(signal.ITIMER_REAL, 0)
    """
    found = bytes.fromhex(python(script, point / "slices/w" / view))
    assert bytes_read(status(point)["pid"]) < 1.1 * size
    assert found == (point / "slices/w" / view).read_bytes()


def test_ctrl_c_reaches_python_during_a_stalled_scan(disk, mount):
    point = mount(disk.source)
    script = (
        "import signal, sys; signal.signal(2, lambda *_: sys.exit(7)); open(sys.argv[1]).read()"
    )
    with disk.stalled():
        reader = disk.start(sys.executable, "-c", script, point / "slices/t1/all.stats.json")
        await_stuck(reader)
        reader.send_signal(signal.SIGINT)
        assert reader.wait(DEADLINE) == 7


def test_keeping_waits_for_a_disk_that_is_only_slow(tmp, root, mount):
    point = mount(EXAMPLE, "--output", tmp / "o.safetensors")
    slow = f"strace -f -o /dev/null -e inject=fdatasync:delay_enter=200ms -p {status(point)['pid']}"
    with subprocess.Popen([*slow.split(), "-e", "fdatasync"], stderr=subprocess.PIPE) as tracer:
        assert b"attached" in tracer.stderr.readline()
        shell("for n in $(seq 25); do echo $n >.$n; done", cwd=point / "staging")
        run("unmount", point, "--keep")
    point = mount(EXAMPLE, "--output", tmp / "o.safetensors")
    assert (point / "staging/.25").read_text() == "25\n"
