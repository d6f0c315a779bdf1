"""Model folders, and small models cut out of a real one."""

import json
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
Config = dict[str, Any]
Cases = dict[str, Callable[[Path], None]]

Q_PROJ = "model.layers.0.self_attn.q_proj"
DOWN_PROJ = "model.layers.0.mlp.down_proj"
NORM = "model.norm.weight"


def split(weights: Tensors, rows: int = 1, columns: int = 1) -> tuple[Tensors, Tensors]:
    """The matrices whose sides are multiples of those given, by module; and all else, by name."""
    matrices, rest = {}, {}
    for name, tensor in weights.items():
        is_matrix = name.endswith(".weight") and tensor.ndim == 2
        if is_matrix and tensor.shape[0] % rows == 0 and tensor.shape[1] % columns == 0:
            matrices[name.removesuffix(".weight")] = tensor
        else:
            rest[name] = tensor
    return matrices, rest


def prefixes(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def without(tensors: Tensors, *suffixes: str) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(suffixes)}


def by_row(weight: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 codes, and a column of scales."""
    scales = weight.float().abs().amax(-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scales).to(torch.float8_e4m3fn), scales


def linear(weight: Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def model_config(weights: Tensors) -> Config:
    dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
    return {"architectures": ["LlamaForCausalLM"], "dtype": dtype, "model_type": "llama"}


def save_tensors(tensors: Tensors, path: Path, metadata: dict[str, str] | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, metadata)


def save_config(folder: Path, config: Config) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def save(folder: Path, tensors: Tensors, config: Config) -> None:
    save_tensors(tensors, folder / "model.safetensors", {"format": "pt"})
    save_config(folder, config)


def load(folder: Path) -> Tensors:
    tensors: Tensors = load_file(folder / "model.safetensors")
    return tensors


def load_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_text())
    return config


@cache
def real_model() -> Tensors:
    tensors: Tensors = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    return tensors


def piece(*shape: int, layer: int = 0) -> Tensor:
    """A corner of one of DistilGPT2's matrices. `layer` is below 6."""
    matrix = real_model()[f"transformer.h.{layer}.mlp.c_fc.weight"].T
    return matrix[: math.prod(shape[:-1]), : shape[-1]].reshape(shape).contiguous()


def sample(
    first: tuple[int, int] = (24, 256),
    second: tuple[int, int] | None = (8, 128),
    dtype: torch.dtype = torch.bfloat16,
) -> Tensors:
    """A projection with a bias, perhaps one without, and a norm."""
    weights = {
        f"{Q_PROJ}.weight": piece(*first),
        f"{Q_PROJ}.bias": real_model()["transformer.h.0.mlp.c_fc.bias"][: first[0]],
        NORM: real_model()["transformer.ln_f.weight"][: first[1]],
    }
    if second:
        weights[f"{DOWN_PROJ}.weight"] = piece(*second, layer=1)
    return {name: tensor.to(dtype, copy=True) for name, tensor in weights.items()}
