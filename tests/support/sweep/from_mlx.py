"""Find the model types that come back whole from mlx-lm, and remake the fixtures of its models."""

import argparse
import dataclasses
import logging
import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

import mlx.core as mx
import torch
import transformers
from mlx.utils import tree_flatten, tree_map
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers

from support import ROOT
from support.quantizers.common import load_config, save_tensors
from support.quantizers.mlx_affine import to_torch
from support.sweep.judge import Mismatch, Plan, Subject, convert, describe, some
from support.tiny_models import HEAD_DIM, NAMES, SPECIAL, WIDTH, perturb, tiny_config

TYPES = ROOT / "src/edit/dequantize/mlx_types.txt"
FIXTURES = ROOT / "tests/fixtures/mlx"
# The models there, with what makes each small.
SMALL = {
    "MixtralForCausalLM": {"num_hidden_layers": 1, "intermediate_size": 32},
    "GPT2LMHeadModel": {"n_layer": 1},
    "Qwen3NextForCausalLM": {
        "num_hidden_layers": 4,
        "num_experts": 2,
        "intermediate_size": 32,
        "linear_key_head_dim": 32,
    },
}
# Values for settings that a tiny model has under no such name.
STAND_INS = {
    "head_dim": HEAD_DIM,
    "rope_theta": 1e4,
    "n_ctx": WIDTH,
    "block_dim": WIDTH,
    "rotary_emb_base": 1e4,
    "rotary_pct": 0.25,
    "rotary_dim": 8,
    "qk_norm": True,
}
USUAL = {
    "granite": {"intermediate_size": WIDTH},
    "granitemoe": {"intermediate_size": WIDTH},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "qwen2_moe": {"decoder_sparse_step": 1},
    "recurrent_gemma": {"num_key_value_heads": 1},
}
YARN = {"type": "yarn", "factor": 1.0}
WORDS = [[1, 5, 9, 22]]
# The largest error of 8 bits, as a share of a tensor's largest value.
TOLERANCE = 0.02


def as_published(source):
    """The settings that mlx-lm wants and today's transformers no longer saves."""
    config = transformers.AutoConfig.from_pretrained(source)
    saved = load_config(source)
    _, arguments = utils._get_classes(saved)
    rope = saved.get("rope_parameters") or {}
    found = {}
    for field in dataclasses.fields(arguments):
        is_needed = field.default is field.default_factory is dataclasses.MISSING
        value = rope.get(field.name, getattr(config, field.name, None))
        if field.name == "rope_scaling":
            found[field.name] = YARN if "kv_lora_rank" in saved else None
        elif saved.get(field.name) is None and value is not None:
            found[field.name] = value
        elif field.name not in saved and (is_needed or field.name in STAND_INS):
            found[field.name] = STAND_INS.get(field.name)
    return found


def quantize(source, folder):
    """As `mlx_lm.convert` does, which also wants a tokenizer."""
    model, _ = utils.load_model(source, model_config=as_published(source))
    config = load_config(source)
    model, config = utils.quantize_model(model, config, group_size=32, bits=8)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    return model


def save_as_published(model, folder):
    """mlx-lm reads GPT-2 only without its prefix."""
    (model.base_model if model.config.model_type == "gpt2" else model).save_pretrained(folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def check(subject):
    """Raises unless each tensor comes back in its place, with nearly its values."""
    save_as_published(subject.model, subject.folder / "base")
    quantize(subject.folder / "base", subject.folder / "mlx")
    done = convert(subject, Plan("mlx", ["--dequantize", "f32", "--allow", "mismatch"], None))
    if done.returncode:
        raise Mismatch(done.stderr)
    found = subject.load("out").state_dict()
    if far := [
        name
        for name, it in subject.model.state_dict().items()
        if (found[name] - it).abs().max() > TOLERANCE * it.abs().max()
    ]:
        raise Mismatch(f"tensors differ: {some(far)}")


def whole_types():
    # mlx-lm's models take some of what a tiny one varies for granted.
    for model_type, settings in USUAL.items():
        SPECIAL[model_type] = SPECIAL.get(model_type, {}) | settings
    for name in NAMES:
        model_type = getattr(transformers, name).config_class.model_type
        if not find_spec(f"mlx_lm.models.{utils.MODEL_REMAPPING.get(model_type, model_type)}"):
            continue
        with tempfile.TemporaryDirectory(prefix="safetfs-sweep-") as scratch:
            try:
                check(Subject(name, Path(scratch)))
            # mlx-lm exits if one of its models lacks a library.
            except (Exception, SystemExit) as error:
                print(f"not {model_type}: {describe(error)}", flush=True)
            else:
                yield model_type


def add_adapter(model, folder, kind):
    settings = {"rank": 2, "scale": 3.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), settings, use_dora=kind == "dora")
    trained = tree_map(
        lambda it: it + mx.random.normal(it.shape) / 16, model.trainable_parameters()
    )
    model.update(trained)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), dict(tree_flatten(trained)))
    config = {"fine_tune_type": kind, "num_layers": len(model.layers), "lora_parameters": settings}
    utils.save_config(config, folder / "adapter_config.json")


def make_fixtures():
    """Each model quantized, an adapter for it, and the logits that MLX gives with and without."""
    shutil.rmtree(FIXTURES, ignore_errors=True)
    logits = {}
    for name, sizes in SMALL.items():
        torch.manual_seed(0)
        mx.random.seed(0)
        model_class = getattr(transformers, name)
        model = model_class(tiny_config(model_class.config_class, vocab_size=32, **sizes))
        perturb(model)
        model_type = model.config.model_type
        with tempfile.TemporaryDirectory(prefix="safetfs-sweep-") as scratch:
            save_as_published(model, scratch)
            quantized = quantize(Path(scratch), FIXTURES / model_type)
        logits[model_type] = to_torch(quantized(mx.array(WORDS))).clone()
        kind = "dora" if model_type == "gpt2" else "lora"
        add_adapter(quantized, FIXTURES / f"{model_type}-adapter", kind)
        logits[f"{model_type}-adapter"] = to_torch(quantized(mx.array(WORDS))).clone()
    save_tensors(logits, FIXTURES / "logits.safetensors")


def main():
    argparse.ArgumentParser(prog="scripts/sweep-mlx", description=__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    transformers.logging.disable_progress_bar()
    types = sorted(set(whole_types()))
    if not types:
        raise SystemExit("no type came back whole, so the command itself may be broken")
    TYPES.write_text("".join(f"{it}\n" for it in types))
    make_fixtures()


if __name__ == "__main__":
    main()
