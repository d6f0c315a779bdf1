"""MLX's affine quantization, saved as mlx-lm saves it."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import torch
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import quantize_model, save_config
from torch import Tensor

from .common import (
    DOWN_PROJ,
    Cases,
    Config,
    Tensors,
    load_config,
    model_config,
    piece,
    sample,
)


def to_mlx(tensor: Tensor) -> Any:
    dtype = getattr(mx, str(tensor.dtype).removeprefix("torch."))
    # NumPy has no BF16, so the values cross as bytes.
    raw = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
    return mx.array(raw).view(dtype).reshape(tensor.shape)


def to_torch(array: Any) -> Tensor:
    dtype = getattr(torch, str(array.dtype).removeprefix("mlx.core."))
    raw = memoryview(array.reshape(-1).view(mx.uint8))
    return torch.frombuffer(raw, dtype=dtype).reshape(array.shape)


def layer_for(module: str, weight: Tensor) -> Any:
    if weight.ndim == 3:
        layer = SwitchLinear(*reversed(weight.shape), bias=False)
    elif module.endswith("embed_tokens"):
        layer = nn.Embedding(*weight.shape)
    else:
        layer = nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight = to_mlx(weight)
    return layer


def quantize(
    weights: Tensors,
    folder: Path,
    bits: int = 4,
    group_size: int = 64,
    by_layer: dict[str, Config | bool] | None = None,
) -> None:
    layers, rest = {}, {}
    for name, tensor in weights.items():
        if name.endswith(".weight") and tensor.ndim in (2, 3):
            module = name.removesuffix(".weight")
            layers[module] = layer_for(module, tensor)
        else:
            rest[name] = to_mlx(tensor)
    model = nn.Module()
    for name, child in tree_unflatten(list(layers.items())).items():
        setattr(model, name, child)
    model, config = quantize_model(
        model,
        model_config(weights),
        group_size,
        bits,
        quant_predicate=lambda module, _: (by_layer or {}).get(module, True),
    )
    folder.mkdir(parents=True, exist_ok=True)
    stored = rest | dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), stored, metadata={"format": "mlx"})
    save_config(config, folder / "config.json")


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    arrays, config = mx.load(str(folder / "model.safetensors")), load_config(folder)["quantization"]
    target = getattr(mx, str(dtype).removeprefix("torch."))
    for module in [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]:
        name, settings = f"{module}.weight", config.get(module, config)
        scales, biases = arrays.pop(f"{module}.scales"), arrays.pop(f"{module}.biases")
        if dtype == torch.float32:
            scales, biases = scales.astype(target), biases.astype(target)
        weight = mx.dequantize(
            arrays[name], scales, biases, settings["group_size"], settings["bits"]
        )
        arrays[name] = weight.astype(target)
    mx.eval(arrays)
    return {name: to_torch(array) for name, array in arrays.items()}


def mixed(folder: Path) -> None:
    experts = "model.layers.0.mlp.switch_mlp.up_proj"
    weights = sample((21, 128)) | {
        "model.embed_tokens.weight": piece(19, 128, layer=2).bfloat16(),
        f"{experts}.weight": piece(3, 10, 128, layer=3).bfloat16(),
        "lm_head.weight": piece(4, 128, layer=4).bfloat16(),
    }
    by_layer: dict[str, Config | bool] = {
        DOWN_PROJ: {"group_size": 32, "bits": 8},
        experts: {"group_size": 128, "bits": 3},
        "lm_head": False,
    }
    quantize(weights, folder, by_layer=by_layer)


CASES: Cases = {
    "mlx-2bit": lambda f: quantize(sample((21, 192)), f, 2),
    "mlx-3bit": lambda f: quantize(sample((21, 96)), f, 3, 32),
    "mlx-4bit": lambda f: quantize(sample((21, 192)), f),
    "mlx-4bit-f32-scales": lambda f: quantize(sample((21, 192), dtype=torch.float32), f),
    "mlx-5bit": lambda f: quantize(sample((21, 192)), f, 5),
    "mlx-6bit": lambda f: quantize(sample((21, 192), dtype=torch.float16), f, 6),
    "mlx-8bit": lambda f: quantize(sample((11, 256), dtype=torch.float16), f, 8, 128),
    "mlx-mixed": mixed,
}
