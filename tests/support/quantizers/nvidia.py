"""NVIDIA's ModelOpt, which quantizes and exports only whole models."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Llama4ForCausalLM, Llama4TextConfig

from .common import Cases, Tensors, load, prefixes, without

# ModelOpt compiles one function with TorchScript, which torch no longer has.
vars(torch.jit).setdefault("script", lambda function: function)

from modelopt.torch import export, quantization  # noqa: E402
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor  # noqa: E402

# Its table has +0 for the code that every other library reads as -0.
NVFP4QTensor.get_e2m1_values(torch.device("cpu"))[8] = -0.0


def quantize_model(model: Any, folder: Path, kind: str) -> None:
    """`kind` is FP8 or NVFP4."""
    model = copy.deepcopy(model).bfloat16()
    model.config.dtype = torch.bfloat16
    model.config.architectures = [type(model).__name__]
    tokens = torch.arange(model.config.vocab_size).reshape(4, -1)
    quantization.quantize(
        model, getattr(quantization, f"{kind}_DEFAULT_CFG"), lambda it: it(tokens)
    )
    export.export_hf_checkpoint(model, export_dir=folder)


def unpack(codes: Tensor, scales: list[Tensor], dtype: torch.dtype) -> Any:
    if codes.dtype != torch.uint8:
        return FP8QTensor(codes.shape, dtype, codes).dequantize(scale=scales[0])
    if codes.ndim == 3:
        # The export transposes stacked experts.
        matrices = zip(codes.mT.contiguous(), scales[0].mT, strict=True)
        return torch.stack([unpack(it, [scale, scales[1]], dtype).T for it, scale in matrices])
    packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), dtype, codes)
    return packed.dequantize(scale=scales[0], double_scale=scales[1], block_sizes={-1: 16})


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = without(load(folder), "input_scale")
    for stem in prefixes(tensors, "_scale"):
        name = stem.removesuffix("_weight")
        scales = [tensors.pop(it) for it in (f"{stem}_scale", f"{stem}_scale_2") if it in tensors]
        tensors[name] = unpack(tensors[name], scales, dtype)
    return tensors


def llama4(folder: Path, kind: str) -> None:
    """It has both linear layers and stacked experts."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    config = Llama4TextConfig(**sizes, **heads, num_local_experts=2)
    quantize_model(Llama4ForCausalLM(config), folder, kind)


CASES: Cases = {
    "modelopt-fp8": lambda f: llama4(f, "FP8"),
    "modelopt-nvfp4": lambda f: llama4(f, "NVFP4"),
}
