"""`load_state_dict`."""

import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import safetfs
import torch
from support import DISTIL, EXAMPLE, ROOT, bytes_read, real_model, shell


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
