"""Starting and ending mounts, as root and as an ordinary user."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    BINARY,
    EXAMPLE,
    eventually,
    has_ended,
    kill,
    mounts_under,
    run,
    shell,
    spool_of,
    status,
)
from support.stopping import stopped

STEP = (1200).to_bytes(8, "little")
# A fusermount3 that says what the real one does when AppArmor refuses its mount point.
CONFINED = """
    printf '#!/bin/sh\\necho fusermount3: mount failed: Permission denied >&2; exit 1' >confined
    chmod 755 confined; mount --bind confined /usr/bin/fusermount3
"""


def test_background_mount_and_unmount(tmp):
    point = tmp / "new/with space"
    done = run("mount", os.path.relpath(EXAMPLE, tmp), "new/with space/", cwd=tmp)
    assert (done.stdout, done.stderr) == ("", "")
    assert (point / "tensors/step").read_bytes() == STEP
    report = status(point)
    assert (report["state"], report["sources"], report["tensors"]) == ("serving", [str(EXAMPLE)], 6)
    assert report["log"] in run("status").stdout
    assert "mounted" in Path(report["log"]).read_text()
    assert "inside the mount" in run("unmount", point / "tensors", code=1).stderr
    (tmp / "link").symlink_to(point)
    run("umount", tmp / "link")
    assert list(point.iterdir()) == []
    eventually(lambda: has_ended(report["pid"]))
    assert "not a safetfs mount" in run("unmount", point, code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_unmounts_even_when_busy(tmp, number):
    daemon = subprocess.Popen(
        ["env", "--default-signal", BINARY, "mount", "-f", EXAMPLE, tmp / "m"],
        stderr=subprocess.PIPE,
    )
    assert b"mounted" in daemon.stderr.readline()
    with open(tmp / "m/tensors/step", "rb"):
        daemon.send_signal(number)
        assert daemon.wait(30) == 0
    assert not mounts_under(tmp)


@pytest.mark.parametrize("cure", ["mount", "unmount"])
def test_a_dead_mount_is_cleared(tmp, mount, cure):
    point = mount(EXAMPLE)
    kill(point, signal.SIGKILL)
    assert "dead" in run("status", point, code=1).stdout
    assert Path(status(point)["log"]).exists()
    run(cure, *[EXAMPLE] * (cure == "mount"), point)
    assert len(mounts_under(tmp)) == (cure == "mount")


def test_a_busy_mount_stays_and_names_its_user(mount):
    point = mount(EXAMPLE)
    with open(point / "tensors/step", "rb") as file:
        assert f"pid {os.getpid()}" in run("unmount", point, code=1).stderr
        assert file.read() == STEP


def test_unfit_mount_points(tmp, mount):
    point = mount(EXAMPLE)
    assert f"safetfs unmount {point}" in run("mount", EXAMPLE, point, code=1).stderr
    assert "not empty" in run("mount", EXAMPLE, tmp, code=1).stderr
    assert "not a folder" in run("mount", EXAMPLE, EXAMPLE, code=1).stderr


def test_options(tmp, mount):
    point = mount(EXAMPLE, "-o", "noexec,x-a=b", "-o", f"direct_io,log={tmp}/log")
    assert "noexec" in shell(f"findmnt -no OPTIONS {point}")
    assert status(point)["log"] == str(tmp / "log")
    assert '"nonsense"' in run("mount", EXAMPLE, tmp / "x", "-o", "nonsense", code=2).stderr


def in_namespace(tmp, script, device_mode="666", fuse_conf=""):
    """Runs `script` with its own /dev, so that the machine's /dev/fuse stays as it is."""
    for folder in ("bin", "dev", "home"):
        (tmp / folder).mkdir()
    shutil.copy(BINARY, tmp / "bin")
    shutil.copy(EXAMPLE, tmp / "m")
    (tmp / "m").chmod(0o644)
    os.chown(tmp / "home", 65534, 65534)
    (tmp / "fuse.conf").write_text(fuse_conf)
    (tmp / "script").write_text(f"""
        mount -t tmpfs none dev
        mknod -m 666 dev/null c 1 3
        {f"mknod -m {device_mode} dev/fuse c 10 229" if device_mode else ""}
        mount --bind dev /dev
        mount --bind fuse.conf /etc/fuse.conf
        mount --bind bin /usr/local/bin
        export PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin HOME={tmp}/home LC_ALL=C
        unset XDG_STATE_HOME
        trap 'umount -l home/mnt 2>/dev/null || true' EXIT
        user() {{ setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }}
        other() {{ setpriv --reuid 1 --regid 1 --clear-groups "$@"; }}
        fails() {{ ! "$@" 2>&1; }}
        {script}
    """)
    return shell("unshare --mount bash -euo pipefail script", cwd=tmp)


def test_an_ordinary_user_s_mount_is_private(tmp, root):
    said = in_namespace(
        tmp,
        """
        user safetfs mount m home/mnt
        user od -An -td8 home/mnt/tensors/step
        fails other cat home/mnt/tensors/step
        fails cat home/mnt/tensors/step
        fails other safetfs unmount home/mnt
        user safetfs status home/mnt
        (cd home && user bash -c 'exec 3<mnt/index.json; ! safetfs unmount mnt 2>&1')
        user safetfs unmount home/mnt
        fails mountpoint home/mnt
        """,
    )
    assert said.split()[0] == "1200"
    assert said.count("step: Permission denied") == 2
    assert f"{tmp}/home/.local/state/safetfs/" in said
    assert "is busy" in said


@pytest.mark.parametrize("mounter", ["user", "env"], ids=["user", "root"])
@pytest.mark.parametrize(
    ("permit", "readable"),
    [
        ("chmod 644", True),
        ("chmod 640", False),
        ("setfacl -m u:1:---", False),
        ("mkdir -m 700 p; chown 65534 p; mv m p; ln -s p/m m; chmod 644", False),
    ],
)
def test_allow_other_follows_the_source_s_permissions(tmp, root, mounter, permit, readable):
    script = f"""
        chown 65534 m; {permit} m
        {mounter} safetfs mount m home/mnt -o allow_other
        user cat home/mnt/tensors/step >/dev/null
        other od -An -td8 home/mnt/tensors/step 2>&1 || true
    """
    said = in_namespace(tmp, script, fuse_conf="user_allow_other\n")
    assert ("1200" if readable else "Permission denied") in said


def test_root_s_mount_is_private(tmp, root):
    script = "safetfs mount m home/mnt; fails user cat home/mnt/tensors/step"
    assert "Permission denied" in in_namespace(tmp, script)


@pytest.mark.parametrize(
    ("device_mode", "before", "options", "cure"),
    [
        (None, "", "", "--device /dev/fuse"),
        ("600", "", "", "chmod 666 /dev/fuse"),
        ("666", "mount --bind fuse.conf /usr/bin/fusermount3", "", "apt install fuse3"),
        ("666", "", "-o allow_other", "/etc/fuse.conf"),
        ("666", CONFINED, "", "/etc/apparmor.d/local/fusermount3"),
        ("666", "mkdir home/mnt", "", "a mount point that you own"),
    ],
)
def test_what_the_machine_lacks_is_named(tmp, root, device_mode, before, options, cure):
    script = f"{before}\nfails user safetfs mount m home/mnt {options}"
    assert cure in in_namespace(tmp, script, device_mode).split("hint:")[1]


def test_fstab(tmp, root):
    (tmp / "fstab").write_text(f"{tmp}/m {tmp}/home/mnt fuse.safetfs defaults,nofail,allow_other")
    script = """
        mkdir home/mnt
        mount --fstab fstab -a
        mount --fstab fstab -a
        findmnt -Jo FSTYPE,OPTIONS home/mnt
        user cmp home/mnt/tensors/step home/mnt/slices/step/all
        umount home/mnt
    """
    (found,) = json.loads(in_namespace(tmp, script))["filesystems"]
    assert found["fstype"] == "fuse.safetfs"
    assert {"ro", "nosuid", "nodev", "allow_other"} <= set(found["options"].split(","))


def test_an_ending_daemon_leaves_the_next_mount_alone(tmp):
    run("mount", EXAMPLE, tmp / "m")
    first = status(tmp / "m")["pid"]
    with stopped(first):
        shell(f"fusermount3 -u {tmp}/m; safetfs mount {EXAMPLE} {tmp}/m")
    eventually(lambda: has_ended(first))
    assert (tmp / "m/tensors/step").read_bytes() == STEP


def test_a_stopped_daemon_does_not_stop_the_commands(mount):
    point = mount(EXAMPLE)
    with stopped(status(point)["pid"]):
        assert status(point)["state"] == "unreachable"
        run("unmount", point)


def test_the_daemon_keeps_nothing_of_its_caller_s(tmp):
    shell(f"said=$(flock lock safetfs mount {EXAMPLE} m 3>&1); flock -n lock true", cwd=tmp)


def test_a_path_may_name_an_inherited_descriptor(tmp):
    shell(f"safetfs mount /dev/fd/3 m --log /dev/fd/4 3<{EXAMPLE} 4>log", cwd=tmp)
    assert (tmp / "m/tensors/step").read_bytes() == STEP
    assert "mounted" in (tmp / "log").read_text()


def test_mounting_reports_in_json(tmp):
    words = ("create", tmp / "o.safetensors", tmp / "m", "--json")
    report = json.loads(run(*words).stdout)
    assert report == {"mount": str(tmp / "m"), "pid": status(tmp / "m")["pid"], "warnings": []}
    (tmp / "m/staging/new").write_bytes(b"new")
    kill(tmp / "m", signal.SIGKILL)
    done = run(*words)
    warnings = json.loads(done.stdout)["warnings"]
    assert [warning.split()[0] for warning in warnings] == ["cleared", "resumed"]
    assert done.stderr == "".join(f"warning: {warning}\n" for warning in warnings)


def test_a_refused_source_leaves_nothing_behind(tmp):
    (tmp / "bad").write_bytes(b"bad")
    before = set(tmp.rglob("*"))
    run("mount", "bad", "m", "--output", "o.safetensors", "--log", "log", cwd=tmp, code=1)
    assert set(tmp.rglob("*")) == before


@pytest.mark.parametrize("call", ["flock", "bind", "chdir"])
def test_a_daemon_that_dies_while_starting_leaves_no_mount(tmp, root, call):
    """At these it has made the mount point, taken the spool, and mounted."""
    tracer = ["strace", "-f", "-o", "/dev/null", "-e", f"inject={call}:signal=KILL"]
    # The command takes a lock as well, but only one.
    tracer[-1] += ":when=2" * (call == "flock")
    words = ("mount", EXAMPLE, tmp / "m", "--output", tmp / "o.safetensors")
    assert "signal 9 while it was starting" in run(*words, prefix=tracer, code=1).stderr
    assert not mounts_under(tmp)
    assert not (tmp / "m").exists()
    run(*words)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("step", ["opening", "new spool", "resuming"])
def test_a_command_that_is_ended_takes_its_daemon_along(tmp, root, step, number):
    out, trace = tmp / "o.safetensors", tmp / "trace"
    words = ("mount", EXAMPLE, tmp / "m", "--output", out)
    if step == "resuming":
        run(*words)
        (tmp / "m/staging/new").write_bytes(b"precious")
        run("unmount", "--keep", tmp / "m")
        (tmp / "m").rmdir()
    # The daemon is stopped at this call, and its command ended meanwhile.
    call, only = ("openat", ["-P", EXAMPLE]) if step == "opening" else ("bind", [])
    tracer = ["strace", "-f", "-o", trace, *only, "-e", f"inject={call}:signal=STOP:when=1"]
    with subprocess.Popen([*tracer, "env", "--default-signal", BINARY, *words]) as traced:
        eventually(lambda: trace.exists() and "stopped by SIGSTOP" in trace.read_text())
        stop = next(line for line in trace.read_text().splitlines() if "stopped by" in line)
        daemon = int(stop.split()[0])
        command = int(Path(f"/proc/{daemon}/stat").read_text().rpartition(") ")[2].split()[1])
        os.kill(command, number)
        eventually(lambda: has_ended(command))
        if step != "opening":
            os.kill(daemon, signal.SIGCONT)
        assert traced.wait(30) == -number
    assert not mounts_under(tmp)
    assert not (tmp / "m").exists()
    assert spool_of(out).exists() == (step == "resuming")
    if step == "resuming":
        run(*words)
        assert (tmp / "m/staging/new").read_bytes() == b"precious"


def test_two_mounts_at_once_do_not_stack(tmp):
    for _ in range(10):
        shell(f"for n in 1 2 3; do safetfs mount {EXAMPLE} m & done; wait", cwd=tmp)
        assert len(mounts_under(tmp)) == 1
        run("unmount", tmp / "m")


def test_a_signal_finds_a_mount_whose_parent_was_renamed(tmp):
    shell(f"safetfs mount {EXAMPLE} before/m; mv before after", cwd=tmp)
    kill(tmp / "after/m", signal.SIGTERM)
    assert not mounts_under(tmp)


def test_an_ordinary_user_stages_and_only_they_commit(tmp, root):
    script = """
        user safetfs mount m home/mnt --output home/o.safetensors -o allow_other
        user mv home/mnt/staging/step home/mnt/staging/steps
        fails other rm -f home/mnt/staging/steps
        fails other safetfs commit home/mnt
        fails safetfs unmount --discard home/mnt
        user cmp m home/mnt/model/m.safetensors
        user safetfs unmount home/mnt
        user safetfs mount m home/mnt
        user cmp m home/mnt/model/m.safetensors
        safetfs ls home/o.safetensors slices
    """
    said = in_namespace(tmp, script, fuse_conf="user_allow_other\n")
    assert said.count("only its owner") == 2
    assert said.endswith("steps\n")


@pytest.mark.parametrize("left", ["", "user mkdir -p home/.o.spool/output/sub"])
def test_a_read_only_output_folder_does_not_wedge_the_spool(tmp, root, left):
    """`left` is what a failed commit of an earlier release left there."""
    script = f"""
        user mkdir -m 555 home/o
        user safetfs mount m home/mnt --output home/o 2>&1
        user mv home/mnt/staging/step home/mnt/staging/steps
        fails user safetfs unmount home/mnt
        {left}
        chmod -R 555 home/.o.spool/output || true
        user chmod u+w home/o
        user safetfs mount m home/mnt --output home/o
        user safetfs unmount home/mnt
        safetfs ls home/o slices
    """
    said = in_namespace(tmp, script)
    assert (said.count("chmod u+w"), said.endswith("steps\n")) == (2, True)


def test_a_report_that_cannot_be_printed_leaves_nothing_mounted(tmp):
    said = shell(f"! safetfs mount {EXAMPLE} mnt --json 2>&1 >/dev/full", tmp)
    assert "No space left" in said
    assert not mounts_under(tmp)
