"""Tracing a daemon's system calls, to make each of them fail in turn."""

import collections
import os
import re
import subprocess
from contextlib import contextmanager

from . import run

STEPS = "openat,mkdir,pwrite64,copy_file_range,chmod,fsync,fdatasync,/^rename,/^unlink,rmdir"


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


def each_step(log, within):
    """`strace -e inject` terms for each traced call that is about a path `within`."""
    seen = collections.Counter()
    for call, rest in re.findall(r"^(\w+)\((.*)", log.read_text(), re.M):
        seen[call] += 1
        if str(within) in rest:
            yield f"inject={call}:when={seen[call]}"


def killed(*words, at, call="rename"):
    """Runs the command until just before its call of that number."""
    killer = ["strace", "-o", os.devnull, "-e", f"inject={call}:signal=KILL:when={at}"]
    assert run(*words, prefix=killer, code=None).returncode != 0
