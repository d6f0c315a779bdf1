"""GPTQ, by GPTQModel."""

from pathlib import Path
from typing import Any

import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils.model import (
    convert_gptq_v1_to_v2_format_module,
    convert_gptq_v2_to_v1_format_module,
)
from torch import Tensor

from .common import (
    Q_PROJ,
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
from .conv1d import layers, small_gpt2

PARTS = ("qweight", "qzeros", "scales", "g_idx")


def empty_layer(config: QuantizeConfig, module: str, outputs: int, inputs: int) -> TorchLinear:
    settings = {
        key: config.dynamic_get(module, key, getattr(config, key))
        for key in ("bits", "group_size", "sym", "desc_act")
    }
    return TorchLinear(
        **settings, in_features=inputs, out_features=outputs, format=config.format
    ).eval()


def pack(
    weight: Tensor, config: QuantizeConfig, module: str, source: torch.nn.Module | None = None
) -> Tensors:
    """`source` is the layer that has the weight, if that is not a `Linear`."""
    outputs, inputs = weight.shape
    layer = empty_layer(config, module, outputs, inputs)
    g_idx = torch.arange(inputs, dtype=torch.int32) // layer.group_size
    if layer.desc_act:
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    quantizer = Quantizer(QuantizeConfig(bits=layer.bits, sym=layer.sym, offload_to_disk=False))
    quantizer.configure(perchannel=True)
    scales, zeros = [], []
    for columns in g_idx.argsort().split(layer.group_size):
        quantizer.find_params(weight[:, columns].float(), weight=True)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    source = source or linear(weight)
    layer.pack_original(source, torch.cat(scales, 1), torch.cat(zeros, 1), g_idx)
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    return {part: getattr(layer, part) for part in PARTS}


def quantize(weights: Tensors, folder: Path, **settings: Any) -> None:
    defaults = {"bits": 4, "group_size": 128, "sym": True, "desc_act": False, "format": "gptq"}
    config = QuantizeConfig(**defaults | settings, offload_to_disk=False)
    matrices, stored = split(weights)
    for module, weight in matrices.items():
        for part, tensor in pack(weight, config, module).items():
            stored[f"{module}.{part}"] = tensor
    save(folder, stored, model_config(weights) | {"quantization_config": config.to_dict()})


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = load(folder)
    config = QuantizeConfig.from_quant_config(load_config(folder)["quantization_config"])
    for module in prefixes(tensors, ".qweight"):
        parts = {part: tensors.pop(f"{module}.{part}") for part in PARTS}
        layer = empty_layer(config, module, parts["scales"].shape[1], len(parts["g_idx"]))
        for part, tensor in parts.items():
            setattr(layer, part, tensor)
        if dtype == torch.float32:
            layer.scales = layer.scales.float()
        if config.format == "gptq":
            # The conversion works in place, and the tensor is a view of the file.
            layer.qzeros = layer.qzeros.clone()
            convert_gptq_v1_to_v2_format_module(layer, layer.bits, config.pack_dtype)
        tensors[f"{module}.weight"] = layer.dequantize_weight().to(dtype).T.contiguous()
    return tensors


def half(first: tuple[int, int] = (24, 256), second: tuple[int, int] = (8, 128)) -> Tensors:
    return sample(first, second, torch.float16)


def with_zero_points_of_0(weights: Tensors) -> Tensors:
    """Version 1 stores each zero point less one, which does not fit for rows with no negatives."""
    rows = [0, 3, 4, 7, 10, 21]
    weights[f"{Q_PROJ}.weight"][rows] = weights[f"{Q_PROJ}.weight"][rows].abs()
    return weights


def asymmetric(folder: Path, **settings: Any) -> None:
    weights = with_zero_points_of_0(half((32, 128), (64, 64)))
    quantize(weights, folder, sym=False, group_size=32, **settings)


def gpt2(folder: Path) -> None:
    model = small_gpt2()
    config = QuantizeConfig(bits=4, group_size=16, sym=False, desc_act=False, offload_to_disk=False)
    stored = {name: parameter.data for name, parameter in model.named_parameters()}
    for module, layer in layers(model).items():
        # The bias is stored as it is, and the empty layer has no room for one.
        layer.bias = None
        for part, tensor in pack(stored.pop(f"{module}.weight").T, config, module, layer).items():
            stored[f"{module}.{part}"] = tensor
    save(folder, stored, model.config.to_diff_dict() | {"quantization_config": config.to_dict()})


CASES: Cases = {
    "gptq-4bit": lambda f: quantize(half(), f),
    "gptq-4bit-asym-desc-act": lambda f: asymmetric(f, desc_act=True),
    "gptq-4bit-v2": lambda f: asymmetric(f, format="gptq_v2"),
    "gptq-2bit-asym": lambda f: asymmetric(f, bits=2),
    "gptq-3bit-asym": lambda f: asymmetric(f, bits=3),
    "gptq-8bit-asym": lambda f: asymmetric(f, bits=8),
    "gptq-4bit-one-group": lambda f: quantize(half(), f, group_size=-1),
    "gptq-4bit-ragged": lambda f: quantize(half((21, 101)), f, group_size=32, sym=False),
    "gptq-dynamic": lambda f: quantize(
        half(), f, dynamic={r"+:.*\.down_proj": {"bits": 8, "group_size": 32}}
    ),
    "gptq-4bit-conv1d": gpt2,
}
