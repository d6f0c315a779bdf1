"""`quant_method: compressed-tensors`, by the library of that name."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.quantization.utils import (
    calculate_qparams,
    generate_gparam,
    maybe_pad_tensor_for_block_quant,
)
from torch import Tensor

from .common import (
    Cases,
    Config,
    Tensors,
    linear,
    load,
    load_config,
    model_config,
    piece,
    prefixes,
    sample,
    save,
    save_config,
    split,
    without,
)

ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def preset(name: str, target: str = "Linear", **changes: Any) -> QuantizationScheme:
    """One of the library's named schemes, with changes to how it quantizes weights."""
    scheme = quantization.preset_name_to_scheme(name, [target])
    if changes:
        scheme.weights = QuantizationArgs(
            **scheme.weights.model_dump(include={"num_bits", "type", "strategy", "group_size"})
            | changes
        )
    return scheme


def observe(weight: Tensor, args: QuantizationArgs) -> Tensors:
    """The scales and zero points. The library leaves finding each group's range to its callers."""
    if args.strategy == "block":
        height, width = args.block_structure
        padded = maybe_pad_tensor_for_block_quant(weight, (height, width))
        groups = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
        groups = groups.flatten(2)
    elif args.strategy == "tensor":
        groups = weight.reshape(1, -1)
    else:
        groups = weight.reshape(len(weight), -1, args.group_size or weight.shape[1])
    found = {}
    if args.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    found["weight_scale"], found["weight_zero_point"] = calculate_qparams(
        groups.amin(-1), groups.amax(-1), args, found.get("weight_global_scale")
    )
    return found


def compress(
    model: torch.nn.Module, rest: Tensors, plain: Config, config: QuantizationConfig, folder: Path
) -> None:
    quantization.apply_quantization_config(model, config, show_progress=False)
    layer: Any
    for layer in model.modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) and scheme.weights:
            for name, value in observe(layer.weight.data, scheme.weights).items():
                getattr(layer, name).data.copy_(value)
    for name, parameter in model.named_parameters():
        if name.endswith(ACTIVATION_SCALES):
            parameter.data.fill_(0.03)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save(folder, rest | model.state_dict(), plain)
    compressor.update_config(str(folder))


def quantize(weights: Tensors, folder: Path, scheme: QuantizationScheme | None = None) -> None:
    scheme = scheme or preset("W4A16")
    matrices, rest = split(weights, columns=scheme.weights.group_size or 1)
    model = torch.nn.Module()
    for module, weight in matrices.items():
        parent = model
        *path, leaf = module.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(leaf, linear(weight))
    config = QuantizationConfig(config_groups={"group_0": scheme})
    compress(model, rest, model_config(weights), config, folder)


def nvfp4_in_f32(tensors: Tensors, module: str) -> Tensor:
    """The two calls that the library's `decompress` makes, which always asks them for BF16."""
    packed = tensors[f"{module}.weight_packed"]
    weight: Tensor = forward.dequantize(
        unpack_fp4_from_uint8(packed, packed.shape[0], packed.shape[1] * 2, torch.float32),
        tensors[f"{module}.weight_scale"].float(),
        args=preset("NVFP4").weights,
        global_scale=tensors[f"{module}.weight_global_scale"],
    )
    return weight


def dequantize(folder: Path, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    tensors = load(folder)
    exact = {}
    if dtype == torch.float32:
        for name, tensor in tensors.items():
            if name.endswith(".weight_scale") and tensor.dtype in (torch.float16, torch.bfloat16):
                tensors[name] = tensor.float()
        for module in prefixes(tensors, ".weight_global_scale"):
            exact[f"{module}.weight"] = nvfp4_in_f32(tensors, module)
    plain = CompressedTensorsDequantizer(folder, dtype=dtype).process(tensors)
    for name, weight in exact.items():
        assert torch.equal(weight.bfloat16().float(), plain[name]), name
    return without(plain | exact, *ACTIVATION_SCALES)


def mixed(folder: Path, keep_patterns: bool = False) -> None:
    """A whole model, since the library gives a cache's scales only to real attention layers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    plain = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=2,
        num_hidden_layers=1,
        num_key_value_heads=1,
        vocab_size=16,
    )
    model = LlamaForCausalLM(plain).bfloat16()
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(piece(2, *parameter.shape, layer=index % 6)[index // 6])
    config = QuantizationConfig(
        config_groups={
            "group_0": preset("FP8", r"re:.*self_attn\.[qkvo]_proj$"),
            "group_1": preset("W4A16", "re:.*(gate|up)_proj$", group_size=16),
            "group_2": preset("W8A16", "re:.*down_proj$", group_size=32, symmetric=False),
        },
        ignore=["lm_head"],
        kv_cache_scheme=QuantizationArgs(num_bits=8, type="float", strategy="tensor"),
    )
    compress(model, {}, plain.to_diff_dict(), config, folder)
    if keep_patterns:
        # The library spells short lists of targets out, but published models have patterns.
        saved = load_config(folder)
        for name, group in saved["quantization_config"]["config_groups"].items():
            group["targets"] = config.config_groups[name].targets
        save_config(folder, saved)


BY_CHANNEL: Config = {"strategy": "channel", "group_size": None}

CASES: Cases = {
    "ct-float-tensor": lambda f: quantize(sample(), f, preset("FP8")),
    "ct-float-channel": lambda f: quantize(sample((21, 100)), f, preset("FP8_DYNAMIC")),
    "ct-float-block-ragged": lambda f: quantize(sample((130, 200)), f, preset("FP8_BLOCK")),
    "ct-int-channel": lambda f: quantize(sample((21, 100)), f, preset("W8A8")),
    "ct-int-group-asym": lambda f: quantize(
        sample(), f, preset("W8A8", strategy="group", group_size=64, symmetric=False)
    ),
    "ct-pack-4bit": lambda f: quantize(sample(), f),
    "ct-pack-4bit-asym": lambda f: quantize(sample((21, 256)), f, preset("W4A16_ASYM")),
    "ct-pack-4bit-channel-ragged": lambda f: quantize(
        sample((21, 101)), f, preset("W4A16", symmetric=False, **BY_CHANNEL)
    ),
    "ct-pack-8bit-channel": lambda f: quantize(
        sample((21, 101), dtype=torch.float16), f, preset("W8A16", **BY_CHANNEL)
    ),
    "ct-pack-3bit-asym": lambda f: quantize(
        sample((21, 144)), f, preset("W3A16", group_size=16, symmetric=False)
    ),
    "ct-nvfp4": lambda f: quantize(sample((21, 144)), f, preset("NVFP4")),
    "ct-mxfp4": lambda f: quantize(sample((21, 160)), f, preset("MXFP4A16")),
    "ct-mxfp8": lambda f: quantize(sample((21, 160)), f, preset("MXFP8A16")),
    "ct-mixed": mixed,
    "ct-mixed-patterns": lambda f: mixed(f, keep_patterns=True),
}
