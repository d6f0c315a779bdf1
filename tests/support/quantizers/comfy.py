"""ComfyUI's scaled FP8, by comfy-kitchen, which has the arithmetic but not the tensors' names."""

import json
from pathlib import Path
from typing import Literal

import comfy_kitchen
import torch
from comfy_kitchen.tensor import TensorCoreFP8Layout
from torch import Tensor

from .common import Cases, Tensors, by_row, load, prefixes, sample, save_tensors, split, without

# Where a file says which layers are quantized.
Marker = Literal["scaled_fp8", "comfy_quant", "metadata"]


def pack(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    codes, parameters = TensorCoreFP8Layout.quantize(weight.float(), dtype=dtype)
    return codes, parameters.scale


def quantize(
    weights: Tensors,
    folder: Path,
    marker: Marker = "comfy_quant",
    dtype: torch.dtype = torch.float8_e4m3fn,
    prefix: str = "",
) -> None:
    matrices, stored = split(weights)
    layer = {"format": str(dtype).removeprefix("torch.")}
    old = marker == "scaled_fp8"
    for module, weight in matrices.items():
        stored[f"{module}.weight"], scale = pack(weight, dtype)
        stored[f"{module}.{'scale_weight' if old else 'weight_scale'}"] = scale
        stored[f"{module}.{'scale_input' if old else 'input_scale'}"] = torch.tensor(0.03)
        if marker == "comfy_quant":
            text = json.dumps(layer).encode()
            stored[f"{module}.comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
    if old:
        stored[f"{prefix}scaled_fp8"] = torch.empty(0, dtype=dtype)
    layers = {"format_version": "1.0", "layers": dict.fromkeys(matrices, layer)}
    metadata = {"_quantization_metadata": json.dumps(layers)} if marker == "metadata" else None
    save_tensors(stored, folder / "model.safetensors", metadata)


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = without(load(folder), "scaled_fp8", ".comfy_quant", ".scale_input", ".input_scale")
    for suffix in ".scale_weight", ".weight_scale":
        for module in prefixes(tensors, suffix):
            name, scale = f"{module}.weight", tensors.pop(module + suffix)
            codes = tensors[name]
            if scale.ndim:
                groups = codes.float().reshape(*scale.shape[:-1], -1)
                tensors[name] = (groups * scale).reshape(codes.shape).to(dtype)
            else:
                tensors[name] = comfy_kitchen.dequantize_per_tensor_fp8(codes, scale, dtype)
    return tensors


def in_groups(weights: Tensors, folder: Path, size: int | None) -> None:
    """With a scale for each row, or for each `size` values of one. comfy-kitchen has neither."""
    matrices, stored = split(weights)
    for module, weight in matrices.items():
        codes, scales = by_row(torch.unflatten(weight, 1, (-1, size)) if size else weight)
        stored[f"{module}.weight"] = codes.reshape(weight.shape)
        stored[f"{module}.scale_weight"] = scales
    save_tensors(stored, folder / "model.safetensors")


def denoiser(prefix: str = "") -> Tensors:
    weights = sample((21, 100))
    return {prefix + name.removeprefix("model."): tensor for name, tensor in weights.items()}


# A file that holds a whole pipeline has its denoiser, and the marker too, under this.
BUNDLED = "model.diffusion_model."

CASES: Cases = {
    "comfy-old": lambda f: quantize(denoiser(), f, "scaled_fp8"),
    "comfy-old-prefixed-e5m2": lambda f: quantize(
        denoiser(BUNDLED), f, "scaled_fp8", torch.float8_e5m2, BUNDLED
    ),
    "comfy-rows": lambda f: in_groups(denoiser(), f, None),
    "comfy-blocks": lambda f: in_groups(denoiser(), f, 4),
    "comfy-new": lambda f: quantize(denoiser(), f),
    "comfy-new-metadata": lambda f: quantize(denoiser(), f, "metadata"),
}
