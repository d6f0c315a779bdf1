"""AWQ in its `gemm` layout, by AutoAWQ."""

from pathlib import Path
from types import SimpleNamespace

import torch
from awq.models._config import AwqConfig
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.quantize.quantizer import AwqQuantizer
from awq.utils.packing_utils import dequantize_gemm
from torch import Tensor

from .common import (
    Cases,
    Tensors,
    linear,
    load,
    load_config,
    model_config,
    prefixes,
    sample,
    save,
    split,
)

PARTS = ("qweight", "qzeros", "scales")


def pack(weight: Tensor, group_size: int) -> Tensors:
    # A real AwqQuantizer runs a model on calibration text as soon as it is made.
    settings = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, weight.half())
    layer = WQLinear_GEMM.from_linear(
        linear(rounded), 4, group_size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    return {part: getattr(layer, part) for part in PARTS}


def quantize(weights: Tensors, folder: Path, group_size: int = 128) -> None:
    # The format allows any multiple of 8 outputs, but the packer takes only multiples of 32.
    matrices, stored = split(weights, rows=32, columns=group_size)
    for module, weight in matrices.items():
        for part, tensor in pack(weight, group_size).items():
            stored[f"{module}.{part}"] = tensor
    config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    save(folder, stored, model_config(weights) | {"quantization_config": config})


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors, config = load(folder), load_config(folder)["quantization_config"]
    for module in prefixes(tensors, ".qweight"):
        codes, zeros, scales = (tensors.pop(f"{module}.{part}") for part in PARTS)
        if dtype == torch.float32:
            scales = scales.float()
        weight = dequantize_gemm(codes, zeros, scales, config["bits"], config["group_size"])
        tensors[f"{module}.weight"] = weight.to(dtype).T.contiguous()
    return tensors


CASES: Cases = {
    "awq-gemm": lambda f: quantize(sample((32, 256), None, torch.float16), f),
    "awq-gemm-group-32": lambda f: quantize(sample((64, 96), (32, 64), torch.float16), f, 32),
}
