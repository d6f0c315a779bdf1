"""Quantizing and merging model folders with other libraries. It needs the group `compressors`."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
PRESETS = {"fp8-dynamic": "FP8_DYNAMIC", "w8a16": "W8A16", "w4a16": "W4A16", "nvfp4a16": "NVFP4A16"}
SCHEMES = ["fp8", *PRESETS, "nf4", "fp8-comfy"]
LAYERS = r"(_proj|\.w[123])\.weight$"


def _as_fp8(name: str, weight: torch.Tensor) -> Tensors:
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config())
    return dict(Fp8Quantize(quantizer).convert({name: weight}))


def _as_nf4(name: str, weight: torch.Tensor) -> Tensors:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    return {name: codes} | {f"{name}.{k}": v.clone() for k, v in state.as_dict(packed=True).items()}


def _as_comfy(name: str, weight: torch.Tensor) -> Tensors:
    """comfy-kitchen has the arithmetic, and not the names."""
    from comfy_kitchen.tensor import TensorCoreFP8Layout

    codes, parameters = TensorCoreFP8Layout.quantize(weight)
    description = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    module = name.removesuffix(".weight")
    return {name: codes, f"{name}_scale": parameters.scale, f"{module}.comfy_quant": description}


BY_TENSOR: dict[str, Callable[[str, torch.Tensor], Tensors]] = {
    "fp8": _as_fp8,
    "nf4": _as_nf4,
    "fp8-comfy": _as_comfy,
}


def quantize(source: Path, out: Path, scheme: str, left: Sequence[str]) -> None:
    """`left` are the modules that are no layers of the blocks."""
    if scheme in PRESETS:
        from llmcompressor import model_free_ptq

        model_free_ptq(source, out, scheme=PRESETS[scheme], ignore=left, device="cpu")
        return
    tensors: Tensors = {}
    for name, weight in load_file(source / "model.safetensors").items():
        tensors |= BY_TENSOR[scheme](name, weight) if re.search(LAYERS, name) else {name: weight}
    out.mkdir()
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    if scheme == "fp8":
        settings = transformers.FineGrainedFP8Config(modules_to_not_convert=list(left))
        config["quantization_config"] = settings.to_dict()
    elif scheme == "nf4":
        config["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=config["dtype"],
            llm_int8_skip_modules=list(left),
        ).to_dict()
    (out / "config.json").write_text(json.dumps(config))


def merge(base: Path, others: dict[Path, dict[str, float]], out: Path, **settings: Any) -> None:
    """`others` has the parameters of each model, and `settings` the rest of mergekit's config."""
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    models = [{"model": str(path), "parameters": own} for path, own in others.items()]
    config = {"base_model": str(base), "models": models, **settings}
    options = MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
    run_merge(MergeConfiguration.model_validate(config), str(out), options)
