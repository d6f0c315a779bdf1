"""What safetensors does not have: load_state_dict, read and DLPack, and mount."""

import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
import weakref
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import safetfs
import torch
from support import (
    DISTIL,
    EXAMPLE,
    ROOT,
    build,
    bytes_read,
    contents,
    kill,
    real_model,
    run,
    shell,
    spool_of,
    write,
)

TORCH_DTYPES = ["bool", "uint8", "int64", "uint16", "float16", "bfloat16", "complex64"]
TORCH_DTYPES += ["float4_e2m1fn_x2", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
TORCH_DTYPES += ["float8_e4m3fnuz", "float8_e5m2fnuz"]


def test_load_state_dict(tmp):
    qkv, steps = torch.randn(6, 4), torch.arange(4)
    safetensors.torch.save_file(
        {"old.qkv": qkv, "skip": torch.ones(1_000_000)}, tmp / "1", {"config": '{"n": 1}'}
    )
    safetensors.torch.save_file({"old.steps": steps, "old.drop": torch.ones(2)}, tmp / "2")

    def transform(name, tensor):
        return {"qkv": zip("qkv", tensor.chunk(3), strict=False), "drop": []}.get(
            name, [(name, tensor)]
        )

    options = {
        "rename": lambda name: name[4:] if name.startswith("old.") else None,
        "slices": lambda name, shape: np.s_[:, : shape[1] // 2] if name == "qkv" else None,
        "transform": transform,
        "dtype": torch.bfloat16,
    }
    safetfs.load_state_dict(EXAMPLE)
    before = bytes_read()
    state = safetfs.load_state_dict([tmp / "1", tmp / "2"], **options)
    assert bytes_read() - before < 500_000
    assert list(state) == ["q", "k", "v", "steps"]
    assert torch.equal(state["k"], qkv[2:4, :2].bfloat16())
    assert torch.equal(state["steps"], steps)
    assert (state.total_size, state.dtypes, state.device) == (
        56,
        {torch.bfloat16, torch.int64},
        "cpu",
    )
    assert (state.json_metadata(), state.json_metadata("absent")) == ({"n": 1}, None)
    torch.save(state, tmp / "pickled")
    assert torch.equal(torch.load(tmp / "pickled")["k"], state["k"])
    with pytest.raises(safetfs.SafetensorError, match="two tensors"):
        safetfs.load_state_dict(EXAMPLE, rename=lambda name: "same")


@pytest.mark.parametrize(
    ("framework", "dtype"),
    [
        ("np", np.float32),
        ("np", np.dtype(">f4")),
        ("jax", jnp.float32),
        pytest.param("tf", "F32", marks=pytest.mark.slow),
        ("mlx", "float32"),
        pytest.param("paddle", "f32", marks=pytest.mark.slow),
    ],
)
def test_load_state_dict_in_each_framework(framework, dtype):
    state = safetfs.load_state_dict(
        EXAMPLE, framework, dtype=dtype, rename=lambda n: n if "." in n else None
    )
    assert (state.total_size, len(state.dtypes)) == (272 * 4, 1)


@pytest.mark.slow
def test_two_ranks_each_read_half(mount):
    mounted = mount(real_model(DISTIL), "--rename", "c_fc", "up_proj")
    said = shell(
        f"GLOO_SOCKET_IFNAME=lo {sys.executable} examples/tensor_parallel.py {mounted}",
        ROOT,
    )
    tensors = safetensors.torch.load_file(real_model(DISTIL) / "model.safetensors")
    wanted = {name: tensor for name, tensor in tensors.items() if "c_fc.weight" in name}
    ranks = re.findall(r"read (\d+) bytes; output sums to (\S+)", said)
    assert len(ranks) == 2
    for read, total in ranks:
        assert int(read) / sum(tensor.nbytes for tensor in wanted.values()) == pytest.approx(
            0.5, abs=0.02
        )
        assert float(total) == pytest.approx(wanted[min(wanted)].double().sum().item(), abs=0.01)


@pytest.mark.parametrize(
    "dtype",
    TORCH_DTYPES,
)
def test_dlpack_in_both_directions(tmp, mount, dtype):
    expected = (torch.arange(48, dtype=torch.uint8) % 2).reshape(3, 16).view(getattr(torch, dtype))
    safetensors.torch.save_file({"w": expected}, tmp / "m")
    tensor = safetfs.read(mount(tmp / "m") / "tensors/w")
    found = torch.from_dlpack(tensor)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    assert safetfs.serialize({"w": tensor}) == (tmp / "m").read_bytes()


def test_dlpack_arguments(mount):
    tensor = safetfs.read(mount(EXAMPLE) / "slices/embed.weight/1,0:4")
    assert (tensor.dtype, tensor.shape, tensor.nbytes, tensor.device) == ("F32", (4,), 16, "cpu")
    assert tensor.__dlpack_device__() == (1, 0)
    assert '"dltensor"' in repr(tensor.__dlpack__())
    assert '"dltensor_versioned"' in repr(tensor.__dlpack__(max_version=(1, 0), dl_device=(1, 0)))
    assert jnp.from_dlpack(tensor).tolist() == [8, 9, 10, 11]
    np.from_dlpack(tensor, copy=True)[0] = -1
    np.from_dlpack(tensor, copy=False)[1] = -1
    assert torch.from_dlpack(tensor.__dlpack__()).tolist() == [8, -1, 10, 11]
    with pytest.raises(ValueError, match="stream"):
        tensor.__dlpack__(stream=5)
    for bad in ({"dl_device": (4, 0)}, {"dl_device": (2, 0), "copy": False}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**bad)


def test_a_producer_s_memory_is_let_go():
    class Producer:
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    for dtype in ("f4", "c16"):
        producer = Producer()
        producer.array = np.ones(3, dtype)
        alive = weakref.ref(producer.array)
        if dtype == "c16":
            with pytest.raises(safetfs.SafetensorError, match="cannot hold the DLPack type"):
                safetfs.serialize({"w": producer})
        else:
            assert safetfs.serialize({"w": producer}).endswith(producer.array.tobytes())
        del producer
        gc.collect()
        assert alive() is None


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
