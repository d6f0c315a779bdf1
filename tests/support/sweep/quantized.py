"""Quantize whole tiny models with each scheme's library, dequantize them, and check what loads."""

import argparse
import json
import logging
import re
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.quantizers.base import SequentialLlama4TextExperts

from support.quantizers import autoawq, bnb, comfy, compressed, fbgemm, fp8, gptq, mxfp4, nvidia
from support.quantizers.common import load, load_config, save
from support.sweep.judge import Plan, Subject, judge
from support.tiny_models import Unusable, outputs

LLAMA4, GPT_OSS = "Llama4ForCausalLM", "GptOssForCausalLM"
CLASSES = ["LlamaForCausalLM", "MixtralForCausalLM", "Qwen3MoeForCausalLM"]
LAYERS = r"(_proj|\.w[123])(\.weight)?$"
GROUP = 32


def compressed_as(name, **changes):
    return compressed, partial(compressed.quantize, scheme=compressed.preset(name, **changes))


# Each scheme's library, and its function from weights to a folder.
SCHEMES = {
    "fp8": (fp8, partial(fp8.quantize, block=(GROUP, GROUP))),
    "fp8-deepseek-v4": (fp8, partial(fp8.as_deepseek_v4, block=(GROUP, GROUP))),
    "fp8-mistral": (fp8, fp8.as_mistral),
    "fbgemm": (fbgemm, fbgemm.quantize),
    "ct-fp8": compressed_as("FP8_DYNAMIC"),
    "ct-int4": compressed_as("W4A16", group_size=GROUP),
    "ct-nvfp4": compressed_as("NVFP4"),
    "ct-mxfp4": compressed_as("MXFP4A16"),
    "gptq": (gptq, partial(gptq.quantize, group_size=GROUP)),
    "awq": (autoawq, partial(autoawq.quantize, group_size=GROUP)),
    "bnb-nf4": (bnb, bnb.quantize),
    "bnb-int8": (bnb, partial(bnb.quantize, bits=8)),
    "comfy": (comfy, comfy.quantize),
    "comfy-blocks": (comfy, partial(comfy.in_groups, size=GROUP)),
}


def with_a_layer_for_each_expert(llama4):
    """The form that transformers gives Llama 4 while it is quantized."""
    model = deepcopy(llama4)
    for layer in model.model.layers:
        if hasattr(layer.feed_forward, "experts"):
            layer.feed_forward.experts = SequentialLlama4TextExperts(model.config)
    return model


def plan_for(subject, library, model=None):
    """The oracle has the library's own dequantized tensors, in `model` if that is given."""
    plain = library.dequantize(subject.folder / "quantized", torch.float32)
    if model:
        model.load_state_dict(plain)
    else:
        save(subject.folder / "expected", plain, load_config(subject.folder / "base"))
        model = subject.load("expected")
    return Plan("quantized", ["--dequantize", "f32"], outputs(model))


def by_layers(library, quantize, subject):
    folder, model = subject.folder / "quantized", None
    weights, config = load(subject.folder / "base"), load_config(subject.folder / "base")
    if subject.name == LLAMA4 and library is not fbgemm:
        model = with_a_layer_for_each_expert(subject.model)
        weights = model.state_dict()
    chosen = r"experts\.\w+_proj$" if library is mxfp4 else LAYERS
    layers = {name: it for name, it in weights.items() if re.search(chosen, name)}
    shutil.rmtree(folder, ignore_errors=True)
    quantize({name: it.bfloat16() for name, it in layers.items()}, folder)
    if library is not comfy:
        config["quantization_config"] = load_config(folder)["quantization_config"]
    if library is compressed:
        others = [name.removesuffix(".weight") for name in weights if name not in layers]
        config["quantization_config"]["ignore"] = others
    rest = {name: it for name, it in weights.items() if name not in layers}
    save(folder, rest | load(folder), config)
    return plan_for(subject, library, model)


def by_modelopt(kind, subject):
    shutil.rmtree(subject.folder / "quantized", ignore_errors=True)
    try:
        nvidia.quantize_model(subject.model, subject.folder / "quantized", kind)
    except Exception as error:
        raise Unusable(f"ModelOpt cannot export it: {error}") from None
    return plan_for(subject, nvidia)


def jobs_for(name):
    if name == GPT_OSS:
        return {"mxfp4": partial(by_layers, mxfp4, mxfp4.quantize)}
    jobs = {scheme: partial(by_layers, *how) for scheme, how in SCHEMES.items()}
    return jobs | {f"modelopt-{it.lower()}": partial(by_modelopt, it) for it in ("FP8", "NVFP4")}


def main():
    parser = argparse.ArgumentParser(prog="scripts/sweep-quantized", description=__doc__)
    parser.add_argument("classes", nargs="*", metavar="CLASS", default=[*CLASSES, LLAMA4, GPT_OSS])
    classes = parser.parse_args().classes
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for name in classes:
        with tempfile.TemporaryDirectory(prefix="safetfs-sweep-") as scratch:
            subject = Subject(name, Path(scratch))
            for scheme, job in jobs_for(name).items():
                verdict, reason = judge(subject, job)
                counts[verdict] += 1
                print(f"{verdict:8}{name} {scheme} {reason}", flush=True)
    print(json.dumps(counts))
    return 1 if counts["wrong"] or counts["refused"] else 0


if __name__ == "__main__":
    sys.exit(main())
