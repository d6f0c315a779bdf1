"""Checks the bytes that remote, GGUF, joined and edited sources give on a device."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import safetfs
import torch

from .. import QUANTIZED
from ..servers.web import Web
from .plain import Tensors, require

Case = tuple[str, safetfs.Checkpoint, Tensors]

# As F32, this spans several of the pinned buffers that a load goes through.
ROWS, COLUMNS = 1100, 4096


def whole_numbers(*shape: int) -> torch.Tensor:
    """Their sums and products are exact in F32, so the order of the arithmetic cannot matter."""
    return torch.randint(-127, 128, shape).float()


def make_gguf(path: Path) -> Tensors:
    """A matrix in Q8_0 and a vector in F32. Returns their values."""
    codes, norm = whole_numbers(ROWS * COLUMNS // 32, 32), torch.randn(COLUMNS)
    scales = torch.rand(len(codes), 1).half()
    blocks = torch.cat([scales.view(torch.int8), codes.to(torch.int8)], dim=1)
    # Each tensor has a name, its dimensions from the last to the first, a type and an offset.
    header = struct.pack("<4sIQQ", b"GGUF", 3, 2, 0)
    header += struct.pack("<Q4sIQIQ", 4, b"norm", 1, COLUMNS, 0, 0)
    header += struct.pack("<Q6sIQQIQ", 6, b"matrix", 2, COLUMNS, ROWS, 8, norm.nbytes)
    header += bytes(-len(header) % 32)
    path.write_bytes(header + norm.numpy().tobytes() + blocks.numpy().tobytes())
    return {"norm": norm, "matrix": (scales.float() * codes).reshape(ROWS, COLUMNS)}


def make_adapter(folder: Path) -> torch.Tensor:
    """A LoRA for the layer `up`, as PEFT saves it. Returns what it adds to the weight."""
    first, second = whole_numbers(4, COLUMNS), whole_numbers(ROWS, 4)
    factors = {"up.lora_A.weight": first, "up.lora_B.weight": second}
    folder.mkdir()
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return 2 * (second @ first)


def make_ranks(folder: Path, weight: torch.Tensor) -> Path:
    """A distributed checkpoint, in which each of two ranks has some columns."""
    folder.mkdir()
    for rank, piece in enumerate(weight.chunk(2, dim=1)):
        corners = json.dumps({"up.weight": {"saved_offsets": [0, rank * COLUMNS // 2]}})
        path = folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        metadata = {"DCP_SHARDING_INFO": corners}
        safetensors.torch.save_file({"up.weight": piece.contiguous()}, path, metadata)
    return folder


def cases(folder: Path, url: str) -> Iterator[Case]:
    """Sources whose bytes are fetched or computed, with what torch makes of the same."""

    def cast(tensors: Tensors) -> Tensors:
        return {name: tensor.bfloat16() for name, tensor in tensors.items()}

    base, other = (
        {"up.weight": whole_numbers(ROWS, COLUMNS), "up.bias": whole_numbers(ROWS)} for _ in "ab"
    )
    safetensors.torch.save_file(base, folder / "base.safetensors")
    safetensors.torch.save_file(other, folder / "other.safetensors")
    blocks = make_gguf(folder / "blocks.gguf")
    merged = base | {"up.weight": base["up.weight"] + make_adapter(folder / "adapter")}
    blended = {name: 0.75 * base[name] + 0.25 * other[name] for name in base}

    local = safetfs.Checkpoint(folder / "base.safetensors")
    remote = safetfs.Checkpoint(f"{url}/base.safetensors")
    yield "Remote", remote, base
    yield "GGUF", safetfs.Checkpoint(folder / "blocks.gguf"), blocks
    yield "Remote GGUF, cast", safetfs.Checkpoint(f"{url}/blocks.gguf").cast("bf16"), cast(blocks)
    yield "Cast", local.cast("bf16"), cast(base)
    yield "LoRA", local.lora(folder / "adapter"), merged
    yield "Blend", local.blend(f"{url}/other.safetensors", 0.25), blended
    yield "Remote, LoRA, cast", remote.lora(folder / "adapter").cast("bf16"), cast(merged)
    weight = base["up.weight"]
    ranks = safetfs.Checkpoint(make_ranks(folder / "ranks", weight), ranks=2)
    yield "Ranks", ranks, {"up.weight": weight}
    torch.save({"up.weight": weight.T}, folder / "columns.pt")
    yield "PyTorch, by columns", safetfs.Checkpoint(folder / "columns.pt"), {"up.weight": weight.T}
    lazy = safetfs.concat([local["up.weight"].T, local["up.weight"].T * 2])
    fused = base | {"fused": torch.cat([weight.T, weight.T * 2])}
    yield "Transposed and fused", local.assign({"fused": lazy}), fused
    doubled = {name: 2 * tensor for name, tensor in base.items()}
    yield "A function", local.map(lambda _, array: 2 * array), doubled
    # With one other model and nothing trimmed, TIES gives that model.
    yield "TIES", local.blend(folder / "other.safetensors", method="ties", density=1), other
    for name in ("fp8-block-ragged", "gptq-4bit", "bnb-nf4"):
        plain = safetensors.torch.load_file(QUANTIZED / f"{name}.expected.safetensors")
        yield f"Dequantized {name}", safetfs.Checkpoint(QUANTIZED / name).dequantize("f32"), plain


def compare_cases(folder: Path, device: str) -> None:
    os.environ |= {"SAFETFS_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    with Web(folder) as web:
        for what, checkpoint, expected in cases(folder, web.url):
            loaded = checkpoint.load("pt", device)
            if loaded.keys() != expected.keys():
                raise SystemExit(f"WRONG: {what}: the names")
            for name, tensor in expected.items():
                require(f"{what}: {name}", loaded[name], tensor, device)
            print(f"{what}: every byte matches")
