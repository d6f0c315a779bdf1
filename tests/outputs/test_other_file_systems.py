"""Outputs on a FUSE file system which, as NFS does, keeps a removed file while it is open."""

import os
import random

import pytest
from support import build, contents, eventually, run, shell, write


@pytest.fixture
def foreign(tmp):
    shell("mkdir real foreign; bindfs --no-allow-other real foreign", cwd=tmp)
    yield tmp / "foreign"
    shell("fusermount3 -uz foreign", cwd=tmp)


@pytest.mark.parametrize("out", ["m.safetensors", "o.safetensors", "o"])
@pytest.mark.parametrize("ending", [[], ["--discard"]])
def test_no_spool_is_left_behind(tmp, mount, foreign, out, ending):
    source = write(foreign / "m.safetensors", build({"a": b"aaaa", "b": b"bbbb"}))
    point = mount(source, "--output", foreign / out)
    shell("printf X | dd of=a conv=notrunc; echo >.t; rm .t", cwd=point / "staging")
    assert "left behind" not in run("unmount", point, *ending).stderr
    assert not list(foreign.glob("*.spool"))
    expected = {source.name} if ending else {source.name, out}
    eventually(lambda: set(os.listdir(tmp / "real")) == expected)
    assert ending or contents(foreign / out)["a"][2] == b"Xaaa"


@pytest.mark.parametrize("error", ["EIO", "EBADF", "ETXTBSY", "ENOSPC"])
def test_any_refusal_of_a_kernel_copy_is_got_round(tmp, root, error):
    data = random.Random(0).randbytes(3 << 20)
    write(tmp / "m", build({"a": data}))
    tracer = f"strace -f -o trace -e trace=copy_file_range -e inject=copy_file_range:error={error}"
    script = f"""
        {tracer} safetfs mount -f m mnt --output o.safetensors &
        until [ -e mnt/staging/a ]; do sleep 0.01; done
        mv mnt/staging/a mnt/staging/b; safetfs unmount mnt; wait
    """
    shell(script, cwd=tmp)
    assert "INJECTED" in (tmp / "trace").read_text()
    assert contents(tmp / "o.safetensors")["b"][2] == data
