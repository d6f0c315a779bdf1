"""`quant_method: fp8`, by transformers.

It takes the block size from the scales' shape, which is wrong at ragged edges, so blocks of
matrices are dequantized by compressed-tensors.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from compressed_tensors.quantization.utils import maybe_pad_tensor_for_block_quant
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from .common import (
    NORM,
    Q_PROJ,
    Cases,
    Tensors,
    load,
    load_config,
    model_config,
    piece,
    prefixes,
    sample,
    save,
    split,
    without,
)
from .mxfp4 import pack as pack_fp4

# The names that DeepSeek and Mistral give scales, which transformers changes as it loads.
PUBLISHERS = r"\.(scale|qscale_weight)$"


def pack(weight: Tensor, config: FineGrainedFP8Config) -> tuple[Tensor, Tensor]:
    rows, columns = weight.shape[-2:]
    if config.weight_block_size and weight.ndim == 2:
        # transformers would leave a ragged matrix unquantized.
        weight = maybe_pad_tensor_for_block_quant(weight, config.weight_block_size)
    packed = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"w": weight})
    return packed["w"][..., :rows, :columns], packed["w_scale_inv"]


def quantize(
    weights: Tensors,
    folder: Path,
    block: tuple[int, int] = (128, 128),
    scale_dtype: torch.dtype = torch.float32,
) -> None:
    scale_fmt = "ue8m0" if scale_dtype == torch.float8_e8m0fnu else "float"
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    stored = dict(weights)
    experts = [name for name, tensor in weights.items() if tensor.ndim == 3 and "experts" in name]
    for name in [f"{module}.weight" for module in split(weights)[0]] + experts:
        stored[name], scale = pack(weights[name], config)
        stored[f"{name}_scale_inv"] = scale.to(scale_dtype)
    save(folder, stored, model_config(weights) | {"quantization_config": config.to_dict()})


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = without(load(folder), ".input_scale", ".activation_scale", ".qscale_act")
    tensors = {re.sub(PUBLISHERS, ".weight_scale_inv", name): it for name, it in tensors.items()}
    block = load_config(folder)["quantization_config"].get("weight_block_size")
    for suffix in "_scale_inv", "_scale":
        for name in prefixes(tensors, suffix):
            weight, scale = tensors[name], tensors.pop(name + suffix)
            if block and weight.ndim == 2 and weight.dtype != torch.int8:
                blocks = FP8BlockDequantizer(weight_block_size=block, dtype=dtype)
                tensors[name] = blocks._create_dequantized_weight(weight, scale)
            else:
                tensors[name] = Fp8Dequantize(None)._dequantize_one(weight, scale, dtype)
    return tensors


def per_tensor(folder: Path) -> None:
    weights = sample()
    config = FineGrainedFP8Config(activation_scheme="static", weight_block_size=None)
    matrices, stored = split(weights)
    for module, weight in matrices.items():
        stored[f"{module}.weight"], scale = pack(weight, config)
        # transformers' layers hold a scalar, and its quantizer makes a 1x1 matrix.
        stored[f"{module}.weight_scale_inv"] = scale.squeeze() if module == Q_PROJ else scale
        stored[f"{module}.activation_scale"] = torch.tensor(0.03)
    save(folder, stored, model_config(weights) | {"quantization_config": config.to_dict()})


def autofp8(folder: Path) -> None:
    """The names and keys that vLLM reads."""
    matrices, stored = split(sample())
    for module, weight in matrices.items():
        stored[f"{module}.weight"], scale = pack(
            weight, FineGrainedFP8Config(weight_block_size=None)
        )
        stored[f"{module}.weight_scale"] = scale.squeeze()
        stored[f"{module}.input_scale"] = torch.tensor(0.03)
    stored["lm_head.weight"] = piece(4, 256, layer=2).bfloat16()
    config = {"activation_scheme": "static", "ignored_layers": ["lm_head"], "quant_method": "fp8"}
    plain = {"model_type": "llama", "torch_dtype": "bfloat16"}
    save(folder, stored, plain | {"quantization_config": config})


def as_deepseek_v4(weights: Tensors, folder: Path, block: tuple[int, int] = (128, 128)) -> None:
    """With E8M0 scales that are called `scale`, and experts of FP4."""
    quantize(weights, folder, block, torch.float8_e8m0fnu)
    stored = {name.replace("weight_scale_inv", "scale"): it for name, it in load(folder).items()}
    for module, weight in split(weights)[0].items():
        if ".experts." in module:
            codes, scales = pack_fp4(weight[None])
            stored[f"{module}.weight"] = codes[0].flatten(1).view(torch.int8)
            stored[f"{module}.scale"] = scales[0].view(torch.float8_e8m0fnu)
    save(folder, stored, load_config(folder))


def as_mistral(weights: Tensors, folder: Path) -> None:
    config = FineGrainedFP8Config(activation_scheme="static", weight_block_size=None)
    matrices, stored = split(weights)
    for module, weight in matrices.items():
        stored[f"{module}.weight"], scale = pack(weight, config)
        stored[f"{module}.qscale_weight"] = scale.squeeze().bfloat16()
        stored[f"{module}.qscale_act"] = torch.tensor(0.03).bfloat16()
    save(folder, stored, model_config(weights) | {"quantization_config": config.to_dict()})


def experts(folder: Path) -> None:
    weights = {
        "model.layers.0.mlp.experts.gate_up_proj": piece(3, 32, 96).bfloat16(),
        "model.layers.0.mlp.experts.down_proj": piece(3, 48, 32, layer=1).bfloat16(),
        NORM: sample()[NORM],
    }
    quantize(weights, folder, block=(16, 32))


CASES: Cases = {
    "fp8-block-ragged": lambda f: quantize(sample((130, 200)), f),
    "fp8-block-bf16-scales": lambda f: quantize(sample(), f, scale_dtype=torch.bfloat16),
    "fp8-block-e8m0-scales": lambda f: quantize(sample(), f, scale_dtype=torch.float8_e8m0fnu),
    "fp8-tensor": per_tensor,
    "fp8-autofp8": autofp8,
    "fp8-experts": experts,
    "fp8-deepseek-v4": lambda f: as_deepseek_v4(
        sample() | {"model.layers.0.mlp.experts.0.w1.weight": piece(9, 96, layer=2).bfloat16()}, f
    ),
    "fp8-mistral": lambda f: as_mistral(sample(), f),
}
