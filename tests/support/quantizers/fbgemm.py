"""`fbgemm_fp8`. Its library needs a GPU, so this has the formula, and transformers' layout."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import FbgemmFp8Config

from .common import Cases, Tensors, by_row, load, model_config, piece, prefixes, sample, save, split

STACKS = ("experts.gate_up_proj", "experts.down_proj")


def pack_stack(name: str, stack: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4's experts are [experts, inputs, outputs], and their scales have two shapes."""
    codes, scales = by_row(stack.mT)
    return codes.mT, scales if name.endswith("down_proj") else scales.mT


def quantize(weights: Tensors, folder: Path) -> None:
    matrices, stored = split(weights)
    for module, weight in matrices.items():
        stored[f"{module}.weight"], stored[f"{module}.weight_scale"] = by_row(weight)
    for name in [name for name in stored if name.endswith(STACKS)]:
        stored[name], stored[f"{name}_scale"] = pack_stack(name, stored[name])
    config = {"quantization_config": FbgemmFp8Config().to_dict()}
    save(folder, stored, model_config(weights) | config)


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = load(folder)
    for name in prefixes(tensors, "_scale"):
        codes, scales = tensors[name], tensors.pop(f"{name}_scale")
        scales = scales.reshape(len(codes), 1, -1) if codes.ndim == 3 else scales
        tensors[name] = (codes.float() * scales).to(dtype)
    return tensors


def square_experts(folder: Path) -> None:
    weights = {
        f"model.layers.0.feed_forward.{name}": piece(3, 16, 16, layer=layer).bfloat16()
        for layer, name in enumerate(STACKS)
    }
    quantize(weights, folder)


CASES: Cases = {
    "fbgemm-rows": lambda f: quantize(sample((21, 100)), f),
    "fbgemm-square-experts": square_experts,
}
