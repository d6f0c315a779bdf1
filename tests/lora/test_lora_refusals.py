"""PEFT's adapters that are faulty, or that cannot be merged."""

import json

import pytest
import torch
from peft import IA3Config, LoHaConfig, get_peft_model
from safetensors.torch import save_file
from support import run
from support.folders import refused
from support.peft_models import (
    QUERY,
    QUERY_KEY,
    adapt,
    llama,
    rewrite,
    saved,
)
from torch import nn
from transformers import AutoModelForCausalLM as Causal

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def zeros(module=QUERY_KEY, **shapes):
    return {
        f"{module}.{part}.weight": shape and torch.zeros(shape) for part, shape in shapes.items()
    }


FAULTS = {
    "no such module": (zeros(QUERY_KEY + "x", lora_A=(3, 16), lora_B=(16, 3)), "q_projx"),
    "unknown part": (zeros(lora_C=(3, 3)), "lora_C"),
    "stray tensor": ({"base_model.model.stray.weight": torch.zeros(3)}, "stray"),
    "wrong columns": (zeros(lora_A=(3, 15)), QUERY),
    "wrong rows": (zeros(lora_B=(17, 3)), QUERY),
    "the right size in the wrong shape": (zeros(lora_A=(3, 8), lora_B=(32, 3)), QUERY),
    "two ranks": (zeros(lora_B=(16, 2)), QUERY),
    "rank 0": (zeros(lora_A=(0, 16), lora_B=(16, 0)), QUERY),
    "a vector": (zeros(lora_A=(48,)), QUERY),
    "no lora_B": (zeros(lora_B=None), "lora_B"),
    "no lora_A": (zeros(lora_A=None), "lora_A"),
    "integers": ({f"{QUERY_KEY}.lora_A.weight": torch.zeros(3, 16, dtype=torch.int32)}, QUERY),
    "short magnitudes": ({f"{QUERY_KEY}.lora_magnitude_vector": torch.ones(15)}, QUERY),
    "short bias": ({f"{QUERY_KEY}.lora_B.bias": torch.ones(15)}, QUERY),
}


@pytest.mark.parametrize(("changes", "named"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_tensor_is_named(tmp, pair, changes, named):
    base, adapter = pair
    rewrite(adapter / "adapter_model.safetensors", changes=changes)
    assert named in refused(base, "--lora", adapter)


def test_lora_bias_needs_a_bias_in_the_base(tmp):
    base = llama(tmp)
    adapter = adapt(Causal.from_pretrained(base), tmp / "adapter", ["up_proj"], lora_bias=True)
    assert "up_proj" in refused(base, "--lora", adapter)


def test_a_convolution_in_groups_is_refused_as_peft_refuses_it(tmp):
    model = nn.ModuleDict({"grouped": nn.Conv2d(4, 4, 3, groups=2)})
    save_file(model.state_dict(), tmp / "base.safetensors")
    adapter = adapt(model, tmp / "adapter", ["grouped"], r=2)
    assert "grouped" in refused(tmp / "base.safetensors", "--lora", adapter)


def test_variants_that_would_merge_wrongly_are_refused_by_name(tmp, pair):
    base, adapter = pair
    file = adapter / "adapter_config.json"
    config = json.loads(file.read_text())
    starts = ["pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga", "astra"]
    variants = [("init_lora_weights", start, start) for start in starts]
    variants += [
        ("alora_invocation_tokens", [1, 2], "alora"),
        ("use_qalora", True, "qalora"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("use_bdlora", {"nblocks": 2}, "bdlora"),
        ("arrow_config", {"top_k": 2}, "arrow"),
        ("kasa_config", {"beta": 0.1}, "kasa"),
    ]
    for key, value, named in variants:
        assert key in config
        file.write_text(json.dumps(config | {key: value}))
        assert named in refused(base, "--lora", adapter).lower()


@pytest.mark.parametrize("kind", [IA3Config, LoHaConfig])
def test_other_methods_are_refused_by_name(tmp, kind):
    base, config = llama(tmp), kind(target_modules=["q_proj", "down_proj"])
    adapter = saved(get_peft_model(Causal.from_pretrained(base), config), tmp / "adapter")
    assert config.peft_type.value in refused(base, "--lora", adapter)


def test_what_is_not_an_adapter(tmp, pair):
    base, adapter = pair
    assert "nowhere" in refused(base, "--lora", tmp / "nowhere")
    assert "/base" in refused(base, "--lora", base)
    (adapter / "adapter_config.json").write_text('{"r": 3,')
    assert "adapter_config.json" in refused(base, "--lora", adapter)


@pytest.mark.parametrize("out", ["", "adapter_model.safetensors"])
def test_the_output_cannot_be_the_adapter(tmp, pair, out):
    base, adapter = pair
    before = {file: file.read_bytes() for file in adapter.iterdir()}
    said = run("convert", base, adapter / out, "--lora", adapter, "--force", code=1).stderr
    assert str(adapter) in said
    assert {file: file.read_bytes() for file in adapter.iterdir()} == before


def test_a_weight_is_a_finite_number_after_a_lora(tmp, pair):
    base, adapter = pair
    for weight in ("nan", "inf", "much"):
        said = run("convert", base, tmp / "out", "--lora", adapter, "--weight", weight, code=2)
        assert f'"{weight}"' in said.stderr
    assert "--lora" in run("convert", base, tmp / "out", "--weight", "2", code=2).stderr
