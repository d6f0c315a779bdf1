"""`safetfs.mount`, and what becomes of the edits when its block ends."""

import os
import signal
import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
import safetfs
from support import EXAMPLE, build, contents, kill, run, spool_of, write


def test_mount_commits(tmp):
    with safetfs.mount(EXAMPLE, tmp / "out.safetensors") as root:
        (root / "staging/step").unlink()
        safetfs.numpy.save_file({"a": np.ones(1)}, root / "staging/a.safetensors")
        with safetfs.Writer(root / "staging/b.safetensors") as writer:
            writer.add("b", b"b")
    assert set(contents(tmp / "out.safetensors")) == set(contents(EXAMPLE)) - {"step"} | {"a", "b"}
    assert not root.exists()


def test_mount_keeps_the_changes_when_it_cannot_commit(tmp):
    out = tmp / "out.safetensors"
    with pytest.raises(KeyError), safetfs.mount(None, out) as root:  # noqa: PT012
        (root / "staging/w").write_bytes(b"x")
        raise KeyError
    resumed = partial(pytest.warns, safetfs.CheckpointWarning, match="resumed the changes")
    refused = pytest.raises(safetfs.SafetensorError, match="w: has no dtype")
    with resumed() as caught, refused, safetfs.mount(None, out, resume=True):
        pass
    assert [warning.filename for warning in caught] == [__file__]
    assert not out.exists()
    with resumed(), safetfs.mount(None, out, resume=True) as root:
        (root / "staging/w.json").write_text('{"dtype": "U8", "shape": []}')
    assert contents(out) == {"w": ("U8", [], b"x")}
    assert not spool_of(out).exists()


def test_a_script_that_is_run_again_does_not_start_from_its_earlier_edits(tmp):
    source, out = write(tmp / "m.safetensors", build({"w": b"a"})), tmp / "out.safetensors"

    def script(fails, **options):
        with safetfs.mount(source, out, **options) as root:
            (root / "staging/w").write_bytes(bytes([(root / "staging/w").read_bytes()[0] + 1]))
            assert not fails

    with pytest.raises(AssertionError):
        script(fails=True)
    for _ in range(2):
        with pytest.raises(safetfs.SafetensorError, match=r"discard=True.*resume=True"):
            script(fails=False)
    with pytest.warns(safetfs.CheckpointWarning, match="discarded"):
        script(fails=False, discard=True)
    assert contents(out) == {"w": ("U8", [1], b"b")}


STOPPED = """
    import os, signal, sys, threading, time, safetfs
    out, stop = sys.argv[1], sys.argv[2:]

    def stop_the_job():
        while os.path.exists(root / "staging"):
            pass
        os.killpg(0, getattr(signal, stop[0]))

    with safetfs.mount(out, out, mount_point=out + ".mnt") as root:
        file = root / "staging/w"
        file.write_bytes(bytes([file.read_bytes()[0] + 1]))
        if stop:
            os.setsid()
            threading.Thread(target=stop_the_job, daemon=True).start()
"""


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_script_that_is_stopped_during_its_commit_does_not_redo_its_edits(tmp, name):
    out = write(tmp / "model/model.safetensors", build({"w": b"a", "big": bytes(200 << 20)})).parent
    script = [sys.executable, "-c", textwrap.dedent(STOPPED), out]
    assert subprocess.run([*script, name], capture_output=True).returncode != 0
    run("wait", out)
    for words in [("convert", out, out, "--drop=big"), ("mount", out, tmp / "m", "--output", out)]:
        assert "already changed" in run(*words, code=1).stderr
    assert "already changed" in subprocess.run(script, capture_output=True, text=True).stderr
    run("recover", out)
    assert run("cat", out, "tensors/w").stdout == "b"
    subprocess.run(script, check=True)
    assert (run("cat", out, "tensors/w").stdout, os.listdir(out)) == ("c", ["model.safetensors"])


def test_mount_raises_if_its_daemon_has_died(tmp):
    refused = pytest.raises(safetfs.SafetensorError, match="could not commit")
    with refused, safetfs.mount(EXAMPLE, tmp / "out.safetensors") as root:
        kill(root, signal.SIGKILL)
    assert not root.exists()


def test_mount_passes_on_what_a_commit_leaves_out(tmp):
    write(tmp / "in/model.safetensors", EXAMPLE.read_bytes())
    write(tmp / "in/pytorch_model.bin", b"")
    warned = pytest.warns(safetfs.CheckpointWarning, match="left out.*pytorch_model.bin")
    with warned, safetfs.mount(tmp / "in", tmp / "out"):
        pass


def test_mount_ends_even_while_a_file_is_open(tmp):
    with safetfs.mount(EXAMPLE) as root:
        file = open(root / "index.json")  # noqa: SIM115
    file.close()
    assert not root.exists()
    with pytest.raises(FileNotFoundError), safetfs.mount(tmp / "absent"):
        pass
