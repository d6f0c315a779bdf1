"""Saving a tiny model as mlx-lm expects it, and having mlx-lm quantize it."""

import dataclasses

import transformers
from mlx_lm import utils

from support.quantizers.common import load_config
from support.tiny_models import HEAD_DIM, WIDTH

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
YARN = {"type": "yarn", "factor": 1.0}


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
