"""GPT-2, whose `Conv1D` layers keep their weights as [inputs, outputs].

Quantizers put their own linear layers in the place of those, and so store the transpose.
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from .common import Tensors, real_model


def small_gpt2() -> GPT2LMHeadModel:
    """One block, with corners of DistilGPT2's tensors. One of its weights is square."""
    config = GPT2Config(
        architectures=["GPT2LMHeadModel"],
        bos_token_id=0,
        dtype="float16",
        eos_token_id=0,
        n_embd=32,
        n_head=2,
        n_inner=64,
        n_layer=1,
        n_positions=8,
        vocab_size=16,
    )
    model = GPT2LMHeadModel(config).half()
    for name, parameter in model.named_parameters():
        parameter.data.copy_(real_model()[name][tuple(map(slice, parameter.shape))])
    return model


def layers(model: GPT2LMHeadModel) -> dict[str, Conv1D]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Conv1D)}


def as_plain(tensors: Tensors) -> Tensors:
    """Turns a library's weights back, and checks that they are then near the original ones."""
    for name, layer in layers(small_gpt2()).items():
        weight = tensors[f"{name}.weight"] = tensors[f"{name}.weight"].T
        assert torch.dist(weight, layer.weight) < 0.2 * layer.weight.norm(), name
    return tensors
