"""`mount`. The daemon is a process of its own: one that served its own reads would deadlock."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ._errors import SafetensorError
from ._native import Source, accept_commit, save_plan
from ._sources import Allow, Opening, StrPath, allowed, paths_of, warn


def _run(*words: StrPath, passed: Sequence[int] = ()) -> dict[str, Any]:
    """Runs a command, which inherits the descriptors in `passed`, and returns its report."""
    import subprocess

    # -P keeps a folder called safetfs in the working directory from being taken for the package.
    command = [sys.executable, "-P", "-m", "safetfs._child"]
    given = json.dumps([os.fspath(word) for word in words] + ["--json"])
    done = subprocess.run(
        command, input=given, capture_output=True, encoding="utf-8", pass_fds=passed
    )
    if done.returncode:
        raise SafetensorError(done.stderr.strip().removeprefix("error: "))
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def _allow_options(allow: Allow) -> list[str]:
    return [f"--allow={word}" for word in allowed(allow)]


def _has_exited(pid: int) -> bool:
    # It is not our child, so it may stay a zombie, whose only thread is its first.
    process = Path("/proc", str(pid))
    try:
        return len(os.listdir(process / "task")) == 1 and ") Z " in (process / "stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return True


def _stop(pid: int, output: str | None) -> None:
    """Has the daemon unmount without committing, even if files are open, and waits for it."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + 2
    while not _has_exited(pid) and time.monotonic() < deadline:
        time.sleep(0.005)
    # A stalled source keeps it from ever exiting, so wait only until it has let go of its spool.
    if output is not None and not _has_exited(pid):
        with suppress(SafetensorError):
            _run("wait", output)


@contextmanager
def mount(
    source: StrPath | Sequence[StrPath] | None,
    output: StrPath | None = None,
    *,
    mount_point: StrPath | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    discard: bool = False,
    resume: bool = False,
    direct_io: bool = False,
    variant: str | None = None,
    anonymous: bool = False,
    ranks: int | None = None,
    allow: Allow = (),
) -> Iterator[Path]:
    """Mounts a checkpoint for the length of a `with` block, and gives the mount's path.

    With an `output`, leaving the block commits `staging/` or raises. After an exception nothing is
    committed, and the changes are kept. The next call then raises, unless it is told to `resume`
    them or to `discard` them. With no `source`, the staging starts empty.
    """
    if resume and discard:
        raise ValueError("give resume=True or discard=True, not both")
    switches = {"--force": force, "--discard": discard, "--direct-io": direct_io}
    # A script that is run again makes its edits again, so it must not start from the earlier ones.
    switches["--no-resume"] = output is not None and not resume
    options = [switch for switch, is_on in switches.items() if is_on]
    options += [] if max_shard_size is None else [f"--max-shard-size={max_shard_size}"]
    options += _allow_options(allow)
    if source is not None:
        options += ["--anonymous"] if anonymous else []
        options += [] if variant is None else [f"--variant={variant}"]
        options += [] if ranks is None else [f"--ranks={ranks}"]
        # With a leading dash, a path would be taken for an option.
        words = ["mount", *(f"./{it}" if it.startswith("-") else it for it in paths_of(source))]
        options += [] if output is None else [f"--output={os.fspath(output)}"]
    elif output is not None:
        words = ["create", str(Path(output).absolute())]
    else:
        raise ValueError("give a source, an output or both")

    def start(root: Path) -> dict[str, Any]:
        try:
            return _run(*words, root, *options)
        except SafetensorError:
            # If the source is at fault, this raises Python's own error for it.
            if source is not None:
                Source(paths_of(source), Opening(variant, anonymous, ranks))
            raise

    with _mounted(start, mount_point, output) as root:
        yield root


def mount_plan(
    source: Source, mount_point: StrPath | None, direct_io: bool, allow: Allow
) -> AbstractContextManager[Path]:
    """Mounts an edited checkpoint. Its plan can hold secrets, so it is handed over in memory."""

    def start(root: Path) -> dict[str, Any]:
        if sys.platform != "linux":
            raise SafetensorError("mounting needs Linux")
        saved, functions = save_plan(source, None, keeps_secrets=True)
        if functions:
            raise SafetensorError(
                "a checkpoint that holds a map cannot be mounted, since only this process has the "
                "function\nhint: save it, and mount that"
            )
        with open(os.memfd_create("safetfs-plan"), "wb") as plan:
            plan.write(saved)
            plan.flush()
            words = ["--plan", f"/dev/fd/{plan.fileno()}", *(["--direct-io"] if direct_io else [])]
            return _run("mount", *words, *_allow_options(allow), root, passed=[plan.fileno()])

    return _mounted(start, mount_point, None)


@contextmanager
def _mounted(
    start: Callable[[Path], dict[str, Any]], mount_point: StrPath | None, output: StrPath | None
) -> Iterator[Path]:
    """`start` mounts on the folder that it is given, and returns the command's report."""
    import tempfile

    root = Path(
        tempfile.mkdtemp(prefix="safetfs-") if mount_point is None else mount_point
    ).absolute()
    owner, out = os.getpid(), None if output is None else str(Path(output).absolute())
    try:
        started = start(root)
        commits = False
        try:
            # A filter can make a warning an exception, which must not leave the mount behind.
            for message in started["warnings"]:
                warn(message)
            yield root
            commits = output is not None and os.getpid() == owner
            said = _run("unmount", root, "--leave-record")["warnings"] if commits else []
        except BaseException as error:
            if commits and not isinstance(error, SafetensorError):
                error.add_note(f"The commit may go on: `safetfs wait {output}` gives its result.")
            elif output is not None:
                error.add_note(
                    f"Changes staged for {output} are kept: "
                    "mount it again with resume=True to go on from them, or with discard=True."
                )
            raise
        finally:
            if os.getpid() == owner:
                _leave(root, started["pid"], out)
    finally:
        if mount_point is None and os.getpid() == owner:
            with suppress(OSError):
                root.rmdir()
    # Until here, a script that was stopped and is run again is kept from repeating its edits.
    if commits and out is not None:
        with suppress(SafetensorError, OSError):
            accept_commit(out)
    for message in said:
        warn(message)


def _leave(root: Path, pid: int, output: str | None) -> None:
    """Makes sure that nothing stays mounted."""
    try:
        (root / ".safetfs").read_bytes()
    except FileNotFoundError:
        pass
    except OSError:
        _run("unmount", root, "--keep")
    else:
        _stop(pid, output)
