"""Checkpoints other than safetensors, from Python."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import safetfs
import safetfs.torch
import torch
from support.containers import assert_same
from support.gguf_files import save_gguf


def test_a_torch_file(tmp):
    large = torch.randn(3000, 3001)
    value = {"t": large.t(), "tied": large, "also": large, "odd": torch.ones(3, dtype=torch.int8)}
    for is_zip in [True, False]:
        torch.save(value, tmp / "m.pt", _use_new_zipfile_serialization=is_zip)
        for backend in ["mmap", "pread"]:
            found = safetfs.torch.load_file(tmp / "m.pt", backend=backend)
            assert_same(found, value)
            found["tied"].zero_()
            assert torch.equal(found["also"], large)
        with open(tmp / "m.pt", "rb") as file, safetfs.safe_open(file, "pt") as opened:
            assert torch.equal(opened.get_slice("t")[[5, 2], ::9], large.t()[[5, 2], ::9])


def test_a_tensor_that_cannot_be_served(tmp):
    torch.save({"w": torch.eye(2).to_sparse()}, tmp / "m.pt")
    with pytest.warns(safetfs.CheckpointWarning, match="sparse"):
        model = safetfs.Checkpoint(tmp / "m.pt")
    with pytest.raises(safetfs.SafetensorError, match="cannot be read"):
        model.save(tmp / "out.safetensors")
    model.assign({"w": torch.eye(2)}).save(tmp / "out.safetensors")


def test_block_types_are_decoded(tmp, mount):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(50, 64)), kind)
    path, values = save_gguf(tmp / "m.gguf", {"q": (blocks, kind)}), gguf.dequantize(blocks, kind)
    with safetfs.safe_open(path, "np") as file:
        assert file.get_slice("q").get_dtype() == "F32"
        np.testing.assert_equal(file.get_tensor("q"), values)
        np.testing.assert_equal(file.get_slice("q")[[7, 1], 3:40], values[[7, 1], 3:40])
    np.testing.assert_equal(np.from_dlpack(safetfs.read(mount(path) / "slices/q/2:4")), values[2:4])
    halves = {"q": torch.from_numpy(values).half()}
    assert_same(safetfs.load_state_dict(path, dtype="float16"), halves)
    model = safetfs.Checkpoint(path)
    with pytest.raises(safetfs.SafetensorError, match="dequantize"):
        model.save(tmp / "out.safetensors")
    model.dequantize(torch.float16).save(tmp / "out.safetensors")
    assert_same(safetensors.torch.load_file(tmp / "out.safetensors"), halves)
