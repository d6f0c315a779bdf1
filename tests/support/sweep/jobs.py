"""The jobs. Each writes what it needs in the subject's folder, and returns a `Plan`."""

import importlib
import re
import shutil
from copy import deepcopy

import peft
import torch
from safetensors.torch import load_file

from support.lora import train
from support.sweep import surgery
from support.sweep.judge import (
    NOT_ADAPTED,
    NOT_FUSED,
    Mismatch,
    Plan,
    compare_tensors,
    convert,
    describe,
)
from support.tiny_models import ORDINARY_TOKENS, Unusable, outputs

JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


@job
def copy(subject):
    return Plan("base", [], subject.model)


@job
def cast(subject):
    return Plan("base", ["--cast", "bf16"], subject.load("base", dtype=torch.bfloat16))


@job
def blend(subject):
    subject.other.save_pretrained(subject.folder / "other")
    ours, theirs = subject.model.state_dict(), subject.other.state_dict()
    mean = {name: (t + theirs[name]) / 2 for name, t in ours.items() if t.is_floating_point()}
    oracle = deepcopy(subject.model)
    oracle.load_state_dict(ours | mean)
    return Plan("base", ["--blend", "other"], oracle)


@job
def layers(subject):
    options = ["--layers", surgery.KEPT_AS_OPTION]
    try:
        stack = surgery.main_stack(subject.model)
        if surgery.has_other_stacks(subject.model, stack):
            options += [
                "--only",
                surgery.stored_glob(subject.model, stack, subject.folder / "base"),
            ]
        oracle = surgery.with_kept_layers(subject.model, stack)
    except Exception as error:
        oracle = Unusable(f"no oracle: {describe(error)}")
    return Plan("base", options, oracle)


def _save_fused(subject, model, name):
    """Saves `model` as it is in memory, if transformers fuses its experts and loads that again."""
    stored = load_file(subject.folder / "base/model.safetensors")
    split = {name for name in stored if re.search(r"experts\.\d", name)}
    if not split or any(re.search(r"experts\.\d", name) for name in model.state_dict()):
        raise Unusable(NOT_FUSED)
    model.save_pretrained(subject.folder / name, save_original_format=False)
    try:
        compare_tensors(subject.load(name), model)
    except Mismatch as mismatch:
        raise Unusable(f"transformers does not load what it saved: {mismatch}") from None


@job
def fuse(subject):
    _save_fused(subject, subject.model, "fused")
    return Plan("base", ["--experts", "fused"], subject.model, stored_as="fused")


@job
def split(subject):
    _save_fused(subject, subject.model, "fused")
    return Plan("fused", ["--experts", "split"], subject.model, stored_as="base")


@job
def blend_fused(subject):
    """Fuses, blends with split experts, splits, and blends with fused ones."""
    _save_fused(subject, subject.other, "other_fused")
    options = ["--experts", "fused", "--blend", "base", "--experts", "split"]
    return Plan("base", [*options, "--blend", "other_fused"], blend(subject).oracle, "base")


@job
def like(subject):
    """A checkpoint as PyTorch Lightning saves it."""
    trained = subject.other
    moments = {"step": torch.tensor(9.0), "exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}
    checkpoint = {
        "state_dict": {f"model.{name}": tensor for name, tensor in trained.state_dict().items()},
        "optimizer_states": [{"state": {0: moments}, "param_groups": [{"params": [0], "lr": 0.1}]}],
        "hyper_parameters": {"lr": 0.1, "architecture": subject.name},
        "epoch": 1,
    }
    torch.save(checkpoint, subject.folder / "last.ckpt")
    return Plan("last.ckpt", ["--like", "base"], trained)


def _quantized(subject, scheme):
    """The oracle is the result as plain weights, which other tests compare with the library's."""
    options = ["--quantize", scheme]
    there_and_back = Plan("base", [*options, "--dequantize", "f32"], None)
    oracle = Unusable("it cannot be dequantized")
    if convert(subject, there_and_back).returncode == 0:
        oracle = outputs(subject.load("out"))
        shutil.rmtree(subject.folder / "out")
    return Plan("base", options, oracle)


@job
def quantize_fp8(subject):
    return _quantized(subject, "fp8")


@job
def quantize_w8a16(subject):
    return _quantized(subject, "w8a16")


@job
def quantize_nf4(subject):
    """Its layers stay quantized in memory, so any other use of a weight shows."""
    # Its kernel for processors with BF16 rounds more, and fails on narrow layers.
    importlib.import_module("bitsandbytes.nn.modules").has_avx512bf16 = lambda: False
    return _quantized(subject, "nf4")


def _module_name(model, module):
    if module is None:
        raise Unusable("it has no such module")
    return next(name for name, each in model.named_modules() if each is module)


def _freeze_what_has_no_gradient(model):
    """Some models use a layer's weight and never call it, so training leaves its LoRA alone."""
    outputs.__wrapped__(model).sum().backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)


def _adapted(subject, settings):
    """Saves an adapter on every linear layer, whose oracle is the model with it unmerged."""
    model = subject.load("base")
    try:
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **settings(model))
        adapted = peft.get_peft_model(model, config).eval()
        _freeze_what_has_no_gradient(adapted.get_base_model())
        train(adapted)
        adapted.save_pretrained(subject.folder / "adapter")
        expected = outputs(adapted.get_base_model())
    except Exception as error:
        raise Unusable(f"{NOT_ADAPTED}: {describe(error)}") from None
    return Plan("base", ["--lora", "adapter"], expected)


@job
def lora(subject):
    return _adapted(subject, lambda model: {})


@job
def lora_embedding(subject):
    return _adapted(
        subject, lambda it: {"modules_to_save": [_module_name(it, it.get_input_embeddings())]}
    )


@job
def lora_head(subject):
    return _adapted(
        subject, lambda it: {"modules_to_save": [_module_name(it, it.get_output_embeddings())]}
    )


@job
def lora_tokens(subject):
    return _adapted(subject, lambda model: {"trainable_token_indices": [*ORDINARY_TOKENS[::2]]})
