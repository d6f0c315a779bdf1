"""Tiny bases, adapters that PEFT trains on them, and judging their merge."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM as Causal
from transformers import GPT2Config, LlamaConfig

from . import run
from .folders import config_of
from .lora import assert_merged, train

WORDS = torch.tensor([[1, 5, 9, 22]])
QUERY = "model.layers.0.self_attn.q_proj"
QUERY_KEY = f"base_model.model.{QUERY}"


def saved(model, folder, **options):
    train(model)
    model.save_pretrained(folder, **options)
    return folder


def llama(tmp, is_tied=False, **options):
    sizes = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=is_tied)
    return saved(Causal.from_config(config), tmp / "base", **options)


def gpt2(tmp, has_prefix=True):
    sizes = {"vocab_size": 23, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    base = saved(Causal.from_config(config), tmp / "base")
    if not has_prefix:
        rewrite(base / "model.safetensors", lambda name: name.removeprefix("transformer."))
    return base


def rewrite(file, rename=lambda name: name, changes=None):
    """Renames the tensors of a file, then adds `changes`, in which None removes a tensor."""
    tensors = {rename(name): each.clone() for name, each in load_file(file).items()}
    tensors = {name: each for name, each in (tensors | (changes or {})).items() if each is not None}
    save_file(tensors, file, {"format": "pt"})


def adapt(model, folder, targets=("q_proj", "v_proj"), **options):
    targets = targets if isinstance(targets, str) else list(targets)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": targets} | options)
    return saved(get_peft_model(model, config), folder)


def merge(model, adapter, weight=1):
    model = PeftModel.from_pretrained(model, adapter)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.scale_layer(weight)
    return model.merge_and_unload().eval()


def assert_loads_as(folder, expected, base, auto=Causal):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_merged(
        model.state_dict(), expected.state_dict(), auto.from_pretrained(base).state_dict()
    )
    torch.testing.assert_close(model(WORDS).logits, expected(WORDS).logits, rtol=1e-4, atol=1e-4)


def check(base, *targets, load=Causal.from_pretrained, **options):
    """Trains an adapter, merges it both ways and compares. Returns the output and the warnings."""
    adapter, out = base.with_name("adapter"), base.with_name("out")
    adapt(load(base), adapter, *targets, **options)
    expected = merge(load(base), adapter)
    said = run("convert", base, out, "--lora", adapter).stderr
    assert_loads_as(out, expected, base)
    changes = {key: getattr(expected.config, key) for key in ("vocab_size", "tie_word_embeddings")}
    assert config_of(out) == config_of(base) | changes
    return out, said


def check_untied(base, *targets, load=Causal.from_pretrained, **options):
    """As `check`, for an adapter that targets a tied embedding or head."""
    adapter, out = base.with_name("adapter"), base.with_name("out")
    adapt(load(base), adapter, *targets, **options)
    unmerged = PeftModel.from_pretrained(load(base), adapter).eval()
    assert "warning" not in run("convert", base, out, "--lora", adapter).stderr
    found = Causal.from_pretrained(out)(WORDS).logits
    torch.testing.assert_close(found, unmerged(WORDS).logits, rtol=1e-4, atol=1e-4)
    # With a head of its own, PEFT's merge gives each tensor too.
    model = load(base)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    assert_loads_as(out, merge(model, adapter), base)
    changes = {"vocab_size": model.config.vocab_size, "tie_word_embeddings": False}
    assert config_of(out) == config_of(base) | changes
