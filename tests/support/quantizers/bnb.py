"""bitsandbytes' 4-bit and 8-bit layers, saved as transformers saves them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from bitsandbytes import functional, nn
from torch import Tensor
from transformers import BitsAndBytesConfig, GPT2LMHeadModel

from .common import Cases, Tensors, load, model_config, prefixes, sample, save, split, without
from .conv1d import small_gpt2


def pack(weight: Tensor, config: BitsAndBytesConfig) -> Tensors:
    outputs, inputs = weight.shape
    if config.load_in_8bit:
        layer = nn.Linear8bitLt(inputs, outputs, False, has_fp16_weights=False, device="meta")
        layer.weight = nn.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
    else:
        settings = {
            "compress_statistics": config.bnb_4bit_use_double_quant,
            "quant_type": config.bnb_4bit_quant_type,
            "quant_storage": config.bnb_4bit_quant_storage,
        }
        layer = nn.Linear4bit(inputs, outputs, False, device="meta", **settings)
        layer.weight = nn.Params4bit(weight, requires_grad=False, module=layer, **settings)
    # Moving a parameter to a device is what quantizes it.
    layer.weight = layer.weight.to("cpu")
    return dict(layer.state_dict())


def quantize(weights: Tensors, folder: Path, bits: int = 4, **settings: Any) -> None:
    if bits == 4:
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | settings
    config = BitsAndBytesConfig(load_in_8bit=bits == 8, **settings)
    matrices, stored = split(weights)
    for module, weight in matrices.items():
        for part, tensor in pack(weight, config).items():
            stored[f"{module}.{part}"] = tensor
    save(folder, stored, model_config(weights) | {"quantization_config": config.to_dict()})


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = without(load(folder), ".weight_format")
    for module in prefixes(tensors, ".SCB"):
        name, scales = f"{module}.weight", tensors.pop(f"{module}.SCB")
        tensors[name] = functional.int8_vectorwise_dequant(tensors[name], scales).to(dtype)
    for name in prefixes(tensors, ".absmax"):
        parts = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
        state = functional.QuantState.from_dict(parts, torch.device("cpu"))
        state.dtype = dtype
        tensors[name] = functional.dequantize_4bit(tensors[name], state)
    return tensors


def gpt2(folder: Path, **settings: Any) -> None:
    with TemporaryDirectory() as plain:
        small_gpt2().save_pretrained(plain)
        config = BitsAndBytesConfig(**settings)
        model = GPT2LMHeadModel.from_pretrained(plain, quantization_config=config, device_map="cpu")
        model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()


CASES: Cases = {
    "bnb-nf4": lambda f: quantize(sample(), f),
    "bnb-fp4": lambda f: quantize(sample(dtype=torch.float16), f, bnb_4bit_quant_type="fp4"),
    # 280 blocks, so that their scales fill one block of 256 and begin another.
    "bnb-nf4-nested": lambda f: quantize(sample((70, 256)), f, bnb_4bit_use_double_quant=True),
    "bnb-nf4-bf16-storage": lambda f: quantize(sample(), f, bnb_4bit_quant_storage="bfloat16"),
    "bnb-nf4-odd": lambda f: quantize(sample((21, 101), (7, 33)), f),
    "bnb-int8": lambda f: quantize(sample((21, 101), dtype=torch.float16), f, bits=8),
    "bnb-nf4-conv1d": lambda f: gpt2(f, load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "bnb-int8-conv1d": lambda f: gpt2(f, load_in_8bit=True),
}
