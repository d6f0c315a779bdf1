"""The MXFP4 experts of gpt-oss, dequantized by transformers.

transformers can pack them only on a GPU, so compressed-tensors does that.
"""

from pathlib import Path

import torch
from compressed_tensors.compressors import MXFP4PackedCompressor
from torch import Tensor
from transformers import Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .common import NORM, Cases, Tensors, load, model_config, piece, prefixes, sample, save, split
from .compressed import observe, preset


def pack(experts: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [experts, outputs, inputs], and gives the blocks and their scales."""
    scheme, rows = preset("MXFP4A16"), experts.flatten(0, 1)
    packed = MXFP4PackedCompressor.compress(
        {"weight": rows} | observe(rows, scheme.weights), scheme
    )
    grid = (*experts.shape[:2], -1)
    return packed["weight_packed"].reshape(*grid, 16), packed["weight_scale"].reshape(grid)


def quantize(weights: Tensors, folder: Path) -> None:
    """The scheme has only stacks, so a matrix [O, I] becomes one expert, [1, I, O]."""
    matrices, stored = split(weights, columns=32)
    stacks = {f"{module}.weight": weight[None] for module, weight in matrices.items()}
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        stacks[name] = stored.pop(name).transpose(1, 2).contiguous()
    for name, stack in stacks.items():
        stored[f"{name}_blocks"], stored[f"{name}_scales"] = pack(stack)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "quantization_config": Mxfp4Config(skipped).to_dict(),
    }
    save(folder, stored, model_config(weights) | config)


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = load(folder)
    for name in prefixes(tensors, "_blocks"):
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    return tensors


def experts(folder: Path) -> None:
    weights = {
        "model.layers.0.mlp.experts.gate_up_proj": piece(3, 96, 42),
        "model.layers.0.mlp.experts.gate_up_proj_bias": piece(3, 42, layer=1),
        "model.layers.0.mlp.experts.down_proj": piece(3, 32, 20, layer=2),
        "model.layers.0.mlp.experts.down_proj_bias": piece(3, 20, layer=3),
        NORM: sample()[NORM],
    }
    quantize({name: tensor.bfloat16() for name, tensor in weights.items()}, folder)


CASES: Cases = {"mxfp4-experts": experts}
