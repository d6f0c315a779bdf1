"""Checks the bytes that a plain safetensors file gives on a device."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import safetfs
import torch
from torch.utils.dlpack import from_dlpack

Tensors = dict[str, torch.Tensor]

SLICES: list[Any] = [np.s_[3:7], np.s_[:, 100:300], np.s_[::3, 1::2], np.s_[-1], np.s_[5:5]]


def make(path: Path, gigabytes: float) -> None:
    """Like a transformer: a few dtypes, matrices of 4 to 64 MiB, and many small vectors."""
    torch.manual_seed(0)
    with safetfs.Writer(path) as writer:
        size = number = 0
        while size < gigabytes * 1e9:
            dtype = [torch.bfloat16, torch.float32, torch.float16][number % 3]
            weight = torch.randn(512 * (1 + number % 8), 4096).to(dtype)
            writer.add(f"layers.{number}.weight", weight)
            writer.add(f"layers.{number}.bias", weight[0, :-1])
            size, number = size + weight.nbytes, number + 1
        writer.add("step", torch.tensor(7))
        writer.add("empty", torch.ones(0, 3))


def require(what: str, found: torch.Tensor, expected: torch.Tensor, device: str) -> None:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)

    facts = (found.dtype, found.shape, found.device.type)
    if facts != (expected.dtype, expected.shape, torch.device(device).type) or not torch.equal(
        raw(found), raw(expected)
    ):
        raise SystemExit(f"WRONG: {what}")


def compare(source: Path, expected: Tensors, device: str) -> None:
    loaded = safetfs.load_state_dict(source, "pt", device)
    for name, tensor in expected.items():
        require(name, loaded[name], tensor, device)
    name = "layers.1.weight"
    with safetfs.safe_open(source, "pt", device) as file:
        for index in SLICES:
            require(f"{name}[{index}]", file.get_slice(name)[index], expected[name][index], device)
    if safetfs.torch.save({name: loaded[name].T}) != safetensors.torch.save(
        {name: expected[name].T.contiguous()}
    ):
        raise SystemExit("WRONG: saving a device tensor")
    print(f"{source}: every byte matches, and so do slices and a save")


def compare_dlpack(folder: Path, expected: torch.Tensor, device: str) -> None:
    path = folder / "raw"
    path.write_bytes(expected.numpy().tobytes())
    path.with_suffix(".json").write_text(f'{{"dtype": "F32", "shape": {list(expected.shape)}}}')
    require("DLPack to torch", from_dlpack(safetfs.read(path, device)), expected, device)
    if device.startswith("cuda"):
        require("pinned", from_dlpack(safetfs.read(path, device, pinned=True)), expected, "cpu")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for package, module in (("cupy", "cupy"), ("jax", "jax.numpy")):
        if (
            device == "mps"
            or not importlib.util.find_spec(package)
            or (package, device) == ("cupy", "cpu")
        ):
            print(f"DLPack to {package}: NOT CHECKED")
            continue
        try:
            array = importlib.import_module(module).from_dlpack(safetfs.read(path, device))
        except RuntimeError as error:
            print(f"DLPack to {package}: NOT CHECKED, as it cannot use {device}: {error}")
            continue
        host = np.array(array.get() if package == "cupy" else array)
        require(f"DLPack to {package}", torch.from_numpy(host), expected, "cpu")
        print(f"DLPack to {package}: matches")
