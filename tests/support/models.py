"""Tiny models of transformers, and judging a folder by loading it."""

from copy import deepcopy

import torch
import transformers

from . import run

TOKENS = torch.arange(3, 15)[None]
SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}


def tiny(kind="LlamaForCausalLM", seed=0, **settings):
    torch.manual_seed(seed)
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**SMALL | settings)).eval()


def wide(kind="LlamaForCausalLM", seed=0, **settings):
    """A model whose layers are whole blocks of every quantization scheme."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    return tiny(kind, seed, **sizes | {"initializer_range": 0.05} | settings)


def tuned(model, seed, spread=0.01):
    """Like a fine-tune: its changes have a part in common with those of any other seed."""
    model, own, shared = deepcopy(model), *map(torch.Generator, ["cpu"] * 2)
    own.manual_seed(seed)
    shared.manual_seed(0)
    for parameter in model.parameters():
        noise = sum(torch.randn(parameter.shape, generator=it) for it in (own, shared))
        parameter.data += spread * noise.to(parameter.dtype)
    return model


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def logits(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, use_cache=False, **inputs).logits


def assert_loads_as(folder, oracle, kind=None):
    model, report = (kind or type(oracle)).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(logits(model), logits(oracle), rtol=1e-4, atol=1e-4)
    run("check", folder)
