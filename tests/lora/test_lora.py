"""`--lora` with PEFT's adapters, against PEFT's own `merge_and_unload`.

That changes both names of a tied weight, so there the model with its adapter unmerged is the judge.
"""

import json
import os
import shutil

import pytest
import safetfs
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support import DISTIL, real_model, run
from support.folders import config_of, refused
from support.lora import assert_merged, tensors_of
from support.peft_models import (
    WORDS,
    adapt,
    assert_loads_as,
    check,
    check_untied,
    gpt2,
    llama,
    merge,
)
from transformers import AutoModelForCausalLM as Causal

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PATTERNS = {
    # The first key that matches wins, and a key matches whole parts at the end of a name.
    "rank_pattern": {"layers.1.self_attn.q_proj": 1, "q_proj": 5, "proj": 7},
    "alpha_pattern": {r"^model\.layers\.0\..*v_proj": 11, "_proj": 2, "(up|v)_proj": 0.5},
}
OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": PATTERNS,
    "rslora with patterns": PATTERNS | {"use_rslora": True},
    "dora": {"use_dora": True},
    "dora with patterns": PATTERNS | {"use_dora": True},
    "every bias": {"bias": "all"},
    "the targets' biases": {"bias": "lora_only"},
    "saved norms": {"modules_to_save": ["norm"]},
    "gaussian": {"init_lora_weights": "gaussian"},
    "orthogonal": {"init_lora_weights": "orthogonal", "r": 4},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(tmp, options):
    out, said = check(llama(tmp), "all-linear", **options)
    assert tensors_of(out).keys() == tensors_of(tmp / "base").keys()
    assert "warning" not in said


def test_overlapping_alpha_patterns_apply_in_the_order_of_the_file(tmp, pair):
    base, adapter = pair
    config = adapter / "adapter_config.json"
    patterns = {"alpha_pattern": {"q_proj": 1, "layers.0.self_attn.q_proj": 30}}
    config.write_text(json.dumps(json.loads(config.read_text()) | patterns))
    run("convert", base, tmp / "out", "--lora", adapter)
    assert_loads_as(tmp / "out", merge(Causal.from_pretrained(base), adapter), base)


@pytest.mark.parametrize("bias", ["none", "all"])
def test_lora_bias(tmp, bias):
    check(llama(tmp), lora_bias=True, bias=bias)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_embedding_and_its_untied_head(tmp, use_dora):
    check(llama(tmp), ["embed_tokens", "lm_head"], use_dora=use_dora)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("has_prefix", [True, False])
def test_gpt2(tmp, has_prefix, use_dora):
    targets = ["c_attn", "c_proj", "c_fc"]
    out, _ = check(gpt2(tmp, has_prefix), targets, fan_in_fan_out=True, use_dora=use_dora)
    assert tensors_of(out).keys() == tensors_of(tmp / "base").keys()


@pytest.mark.parametrize("other", ["wpe", "wte", "lm_head"])
def test_fan_in_fan_out_is_only_for_conv1d_layers(tmp, other):
    # The config has one flag for them all, and attn.c_proj and wpe are square.
    judge = check if other == "wpe" else check_untied
    judge(gpt2(tmp, has_prefix=False), ["c_attn", "c_proj", other], fan_in_fan_out=True)


def test_saved_modules_and_biases_of_a_base_without_its_prefix(tmp):
    options = {"modules_to_save": ["ln_f"], "bias": "all", "fan_in_fan_out": True}
    out, _ = check(gpt2(tmp, has_prefix=False), ["c_attn"], **options)
    assert tensors_of(out).keys() == tensors_of(tmp / "base").keys()


def test_a_base_in_shards(tmp):
    out, _ = check(llama(tmp, max_shard_size="4KB"), "all-linear")
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp / "base"))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("targets", "to_save"),
    [
        (["q_proj"], ["embed_tokens", "lm_head"]),
        (["q_proj"], None),
        (["embed_tokens", "lm_head"], None),
    ],
    ids=["modules_to_save", "saved by PEFT itself", "targeted"],
)
def test_resized_embeddings(tmp, is_tied, targets, to_save):
    def load(base):
        model = Causal.from_pretrained(base)
        model.resize_token_embeddings(29, mean_resizing=False)
        return model

    judge = check_untied if is_tied and "lm_head" in targets else check
    judge(llama(tmp, is_tied), targets, load=load, modules_to_save=to_save)
    assert config_of(tmp / "out")["vocab_size"] == 29


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_an_update_to_a_tied_weight_unties_it(tmp, targets):
    check_untied(llama(tmp, is_tied=True), targets)


@pytest.mark.parametrize("to_save", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_saving_a_tied_module_unties_it(tmp, to_save):
    out, _ = check(llama(tmp, is_tied=True), modules_to_save=to_save)
    assert config_of(out)["tie_word_embeddings"] is False


def test_a_saved_head_beside_an_update_to_its_embedding(tmp):
    check(llama(tmp, is_tied=True), ["embed_tokens"], modules_to_save=["lm_head"])


def test_untying_a_config_that_is_tied_by_default(tmp):
    base = gpt2(tmp, has_prefix=False)
    config = {key: value for key, value in config_of(base).items() if key != "tie_word_embeddings"}
    (base / "config.json").write_text(json.dumps(config))
    out, _ = check(base, ["c_attn"], fan_in_fan_out=True, modules_to_save=["lm_head"])
    assert config_of(out)["tie_word_embeddings"] is False


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_ensure_weight_tying_of_a_saved_module(tmp, module):
    out, _ = check(llama(tmp, is_tied=True), modules_to_save=[module], ensure_weight_tying=True)
    assert config_of(out)["tie_word_embeddings"]


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_ensure_weight_tying_adds_an_update_once(tmp, module):
    base = llama(tmp, is_tied=True)
    adapter = adapt(
        Causal.from_pretrained(base), tmp / "adapter", [module], ensure_weight_tying=True
    )
    run("convert", base, tmp / "out", "--lora", adapter)
    # merge_and_unload adds it twice, so the oracle is the model as it was trained.
    expected = PeftModel.from_pretrained(Causal.from_pretrained(base), adapter)(WORDS).logits
    torch.testing.assert_close(Causal.from_pretrained(tmp / "out")(WORDS).logits, expected)
    assert config_of(tmp / "out")["tie_word_embeddings"]


@pytest.mark.parametrize("options", [{}, {"lora_bias": True}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("weight", ["0.25", "-1.5"])
def test_weight(tmp, weight, options):
    base = llama(tmp)
    adapter = adapt(Causal.from_pretrained(base), tmp / "adapter", **options)
    run("convert", base, tmp / "out", "--lora", adapter, "--weight", weight)
    assert_loads_as(tmp / "out", merge(Causal.from_pretrained(base), adapter, float(weight)), base)


def test_adapters_in_a_row_each_have_their_own_weight(tmp, pair):
    base, first = pair
    second = adapt(Causal.from_pretrained(base), tmp / "second", ["v_proj"], use_dora=True)
    third = adapt(Causal.from_pretrained(base), tmp / "third", ["v_proj", "up_proj"], r=2)
    edits = ["--lora", first, "--weight=0.5", "--lora", second, "--lora", third, "--weight=-2"]
    run("convert", base, tmp / "out", *edits)
    expected = merge(merge(merge(Causal.from_pretrained(base), first, 0.5), second), third, -2)
    assert_loads_as(tmp / "out", expected, base)


def test_only_and_except_match_the_names_of_the_base(tmp):
    base = gpt2(tmp, has_prefix=False)
    options = {"fan_in_fan_out": True, "modules_to_save": ["ln_f"]}
    adapter = adapt(Causal.from_pretrained(base), tmp / "adapter", ["c_attn", "c_fc"], **options)
    limits = ["--only", "h.1.*", "--only", "h.0.mlp.c_fc.weight", "--except", "h.1.mlp.*"]
    run("convert", base, tmp / "out", "--lora", adapter, *limits)
    before, merged = tensors_of(base), merge(Causal.from_pretrained(base), adapter).transformer
    chosen = ["h.0.mlp.c_fc.weight", "h.1.attn.c_attn.weight"]
    expected = before | {name: merged.state_dict()[name] for name in chosen}
    assert_merged(tensors_of(tmp / "out"), expected, before)
    assert '"zzz"' in refused(base, "--lora", adapter, "--only", "zzz")


@pytest.mark.parametrize("form", ["file", "bin folder", "bin file"])
def test_forms_of_an_adapter(tmp, pair, form):
    base, adapter = pair
    file = adapter / "adapter_model.safetensors"
    if "bin" in form:
        torch.save(load_file(file), adapter / "adapter_model.bin")
        file.unlink()
        file = adapter / "adapter_model.bin"
    run("convert", base, tmp / "out", "--lora", file if "file" in form else adapter)
    assert_loads_as(tmp / "out", merge(Causal.from_pretrained(base), adapter), base)


def test_an_adapter_without_its_config_needs_an_alpha(tmp, pair):
    base, adapter = pair
    lone = shutil.copy(adapter / "adapter_model.safetensors", tmp / "lone.safetensors")
    for weight in [], ["--weight", "2"]:
        said = refused(base, "--lora", lone, *weight)
        assert "adapter_config.json" in said
        assert "--alpha" in said
    assert "alpha of its own" in refused(base, "--lora", adapter, "--alpha", "5")
    run("convert", base, tmp / "out", "--lora", lone, "--alpha", "5", "--weight", "0.5")
    expected = merge(Causal.from_pretrained(base), adapter, 0.5)
    assert_loads_as(tmp / "out", expected, base)
    safetfs.Checkpoint(base).lora(lone, weight=0.5, alpha=5).save(tmp / "python")
    assert_loads_as(tmp / "python", expected, base)


def test_an_adapter_in_the_folder_of_its_base(tmp, mount, pair):
    base, adapter = pair
    both = shutil.copytree(base, tmp / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    run("convert", both, tmp / "out", "--lora", both)
    expected = merge(Causal.from_pretrained(base), adapter)
    # If the adapter were still there, transformers would apply it a second time.
    for folder in (tmp / "out", mount(both, "--lora", both) / "model"):
        assert not list(folder.glob("adapter*"))
        assert_loads_as(folder, expected, base)


def test_in_place(tmp, pair):
    base, adapter = pair
    out = shutil.copytree(base, tmp / "out")
    run("convert", out, out, "--lora", adapter)
    assert_loads_as(out, merge(Causal.from_pretrained(base), adapter), base)


@pytest.mark.slow
def test_a_real_model_loads_merged_from_a_mount(tmp, mount):
    base, targets = real_model(DISTIL), ["c_attn", "c_proj", "c_fc"]
    options = {"r": 16, "lora_alpha": 1, "fan_in_fan_out": True}
    adapter = adapt(Causal.from_pretrained(base), tmp / "adapter", targets, **options)
    expected = merge(Causal.from_pretrained(base), adapter)
    model = Causal.from_pretrained(mount(base, "--lora", adapter) / "model")
    last = [each.transformer.h[-1].state_dict() for each in (model, expected)]
    torch.testing.assert_close(*last, rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(model(WORDS).logits, expected(WORDS).logits, rtol=1e-4, atol=1e-3)
