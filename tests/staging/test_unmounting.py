"""Each way to end a mount that has edits, and whether it commits, keeps or discards them."""

import ctypes
import json
import os
import signal

import pytest
from support import EXAMPLE, kill, mounts_under, run, shell
from support.edited_mount import RESULT, EditedMount, tensors_at


def abort(point):
    connection = os.minor(point.stat().st_dev)
    script = (
        f"mount -t fusectl none {point.parent}/in; echo 1 >{point.parent}/in/{connection}/abort"
    )
    shell(f"unshare --mount sh -c '{script}'")


@pytest.mark.parametrize("ending", ["signal", "abort", "--keep"])
def test_endings_that_do_not_commit(tmp, root, ending):
    edited = EditedMount(tmp / "edited", "file", again=False)
    if ending == "signal":
        os.kill(edited.pid, signal.SIGTERM)
    elif ending == "abort":
        abort(edited.point)
    else:
        run("unmount", edited.point, ending)
    assert "same mount command, without --discard" in run("wait", edited.out, code=1).stderr
    assert not edited.out.exists()
    assert not mounts_under(tmp)
    edited.assert_recovers()


def test_plain_umount_and_wait(tmp):
    edited = EditedMount(tmp / "edited", "file", again=False)
    shell(f"touch {edited.point}/staging/stray; fusermount3 -u {edited.point}")
    assert "stray: has no dtype" in run("wait", edited.out, code=1).stderr
    assert "resumed" in run(*edited.command).stderr
    shell(f"rm {edited.point}/staging/stray; fusermount3 -u {edited.point}")
    for _ in range(2):
        assert "wrote" in run("wait", edited.out).stderr
    assert tensors_at(edited.out) == RESULT
    run("wait", tmp / "typo.safetensors", code=1)


def test_discarding(tmp):
    edited = EditedMount(tmp / "edited", "file", again=False)
    with open(edited.point / "index.json"):
        assert "busy" in run("unmount", "--discard", edited.point, code=1).stderr
    shell(f"fusermount3 -u {edited.point}; safetfs wait {edited.out}")
    assert tensors_at(edited.out) == RESULT

    edited = EditedMount(tmp / "edited", "file", again=False)
    kill(edited.point, signal.SIGKILL)
    assert "discarded the changes" in run(*edited.command, "--discard").stderr
    (edited.point / "staging/a").unlink()
    run("unmount", "--discard", edited.point)
    assert not list(edited.out.parent.glob("*out*"))


def test_a_forced_unmount_does_not_commit_an_open_file(tmp, root):
    edited = EditedMount(tmp / "edited", "file", again=False)
    descriptor = os.open(edited.point / "staging/b", os.O_WRONLY)
    os.close(os.dup(descriptor))
    os.write(descriptor, b"F")
    force_and_detach = 3
    assert ctypes.CDLL(None).umount2(bytes(edited.point), force_and_detach) == 0
    assert "open for writing" in run("wait", edited.out, code=1).stderr
    with pytest.raises(OSError, match="connect"):
        os.close(descriptor)


def test_discarding_outlasts_a_bind_mount(tmp, root):
    edited = EditedMount(tmp / "edited", "file", again=False)
    script = f"""
        mkdir bound; mount --bind {edited.point} bound
        timeout 3 safetfs unmount --discard {edited.point} 2>&1 || umount bound
        safetfs wait {edited.out} 2>&1
    """
    said = shell(script, cwd=tmp)
    assert ("still mounted" in said, "discarded" in said) == (True, True)
    assert not edited.out.exists()


def test_every_unmount_reports_in_json(tmp, mount):
    def unmounted(point, *options):
        said = json.loads(run("unmount", point, "--json", *options).stdout)
        return said["output"], [key for key in ("written", "kept", "discarded") if said[key]]

    assert unmounted(mount(EXAMPLE)) == (None, [])
    edited = EditedMount(tmp / "edited", "file", again=False)
    assert unmounted(edited.point, "--keep") == (str(edited.out), ["kept"])
    run(*edited.command)
    kill(edited.point, signal.SIGKILL)
    assert unmounted(edited.point, "--keep") == (None, ["kept"])
    run(*edited.command)
    assert unmounted(edited.point) == (str(edited.out), ["written"])


def test_keeping_fails_if_the_changes_cannot_be_synced(tmp, root):
    edited = EditedMount(tmp / "edited", "file", again=False)
    with edited.traced("-e", "inject=fdatasync:error=EIO"):
        shell("mv moved elsewhere", cwd=edited.point / "staging")
        assert "cannot sync" in run("unmount", edited.point, "--keep", code=1).stderr


@pytest.mark.parametrize(("options", "undone"), [([], "commit"), (["--discard"], "discard")])
def test_clearing_a_dead_staging_is_no_success(tmp, options, undone):
    edited = EditedMount(tmp / "edited", "file", again=False)
    kill(edited.point, signal.SIGKILL)
    assert f"could not {undone}" in run("unmount", edited.point, *options, code=1).stderr
    assert not mounts_under(tmp)
    edited.assert_recovers()
