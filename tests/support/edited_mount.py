"""A mount with known edits, and the check that none is lost and OUT is wholly old or new."""

import os
import shutil
import signal

from . import build, contents, eventually, has_ended, run, shell, spool_of, status, write
from .strace import STEPS, tracing

SOURCE = {"a": b"a" * 5000, "b": b"bbbb", "c": b"cccc", "gone": b"g"}
RESULT = {"moved": b"a" * 5000, "b": b"bXbb", "c": b"cccc"}
EDITS = "mv a moved; mv gone .kept; printf X | dd of=b bs=1 seek=1 conv=notrunc; sync b ."
OUTPUTS = {"file": "out.safetensors", "in place": "in/model.safetensors", "folder": "out"}


def tensors_at(out):
    return {name: tensor[2] for name, tensor in contents(out).items()} if out.exists() else None


class EditedMount:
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
