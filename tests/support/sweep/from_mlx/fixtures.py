"""Making the quantized models and adapters in tests/fixtures/mlx."""

import shutil
import tempfile
from pathlib import Path

import mlx.core as mx
import torch
import transformers
from mlx.utils import tree_flatten, tree_map
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers

from support import ROOT
from support.quantizers.common import save_tensors
from support.quantizers.mlx_affine import to_torch
from support.sweep.from_mlx.converting import quantize, save_as_published
from support.tiny_models import perturb, tiny_config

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
WORDS = [[1, 5, 9, 22]]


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
