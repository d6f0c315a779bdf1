"""From one GGUF to another, and back to a model of transformers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import contents, metadata_of, run
from support.folders import converted, refused
from support.gguf_files import save_gguf
from support.llama_cpp import convert, needs_llama, vocabularies
from support.llama_cpp.models import (
    LLAMA3,
    STRETCHED,
    assert_runs_as,
    differing,
    keys,
    made,
    make,
    tensors,
)
from support.lora import train
from support.models import assert_loads_as


def of_unknown_architecture(path):
    def fill(writer):
        writer.add_custom_alignment(64)
        writer.add_uint8("small", 7)
        writer.add_int64("large", -(2**60))
        writer.add_float64("exact", 0.1)
        writer.add_float32("nan", float("nan"))
        writer.add_array("nested", [["a", "b"], ["c"]])
        writer.add_string("number", "12")
        writer.add_string("tokenizer.chat_template", "old")

    blocks = np.random.default_rng(0).integers(256, size=(3, 66), dtype=np.uint8)
    kind = gguf.GGMLQuantizationType.IQ2_XXS
    return save_gguf(path, {"z": (blocks, kind), "a": np.arange(5, dtype=np.int16)}, fill)


def test_no_edit_changes_no_byte(tmp):
    source = of_unknown_architecture(tmp / "a.gguf")
    assert made(source).read_bytes() == source.read_bytes()


def test_keys_change_in_place_and_keep_their_types(tmp):
    source = of_unknown_architecture(tmp / "a.gguf")
    old_keys, old_tensors = keys(source), tensors(source)
    assert "small" in refused(source, "--set-metadata", "small=300", out="a.gguf")
    changes = {"small": 200, "number": "13", "tokenizer.chat_template": '{{ "é" }}\n'}
    run("convert", source, source, *(f"--set-metadata={key}={it}" for key, it in changes.items()))
    assert tensors(source) == old_tensors
    expected = old_keys | {key: (old_keys[key][0], it) for key, it in changes.items()}
    assert repr(keys(source)) == repr(expected)


def test_quantizing_a_gguf(tmp):
    make("llama", tmp / "model")
    plain, direct = made(tmp / "model", name="plain.gguf"), made(tmp / "model", "q4_k_m")
    again = made(plain, "q4_k_m", name="again.gguf")
    assert (tensors(again), keys(again)) == (tensors(direct), keys(direct))
    assert "already quantized" in refused(direct, "--quantize", "q8_0", out="x.gguf")


@needs_llama
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_an_adapter(tmp, name):
    base = make(name, tmp / "model", torch.float32)
    tuned = get_peft_model(base, LoraConfig(target_modules=["q_proj", "down_proj"]))
    train(tuned)
    tuned.save_pretrained(tmp / "adapter")
    plain, small = (
        made(tmp / "model", name="plain.gguf"),
        made(tmp / "model", "q8_0", name="8.gguf"),
    )
    assert_runs_as(made(plain, None, "--lora", tmp / "adapter"), tuned)
    merged = made(small, None, "--lora", tmp / "adapter")
    assert_runs_as(merged, tuned, tolerance=0.3)
    changed = [f"blk.{layer}.{it}.weight" for layer in (0, 1) for it in ("attn_q", "ffn_down")]
    assert differing(tensors(merged), tensors(small)) == changed
    assert keys(merged) == keys(small)


@needs_llama
def test_keeping_some_layers(tmp):
    oracle = make("qwen3_moe", tmp / "model", torch.float32, num_hidden_layers=3)
    oracle.model.layers = oracle.model.layers[::-2]
    oracle.config.num_hidden_layers = 2
    assert_runs_as(made(made(tmp / "model", name="plain.gguf"), None, "--layers", "2,0"), oracle)
    small = made(tmp / "model", "q4_k_m", name="4.gguf")
    before, after = tensors(small), tensors(made(small, None, "--layers", "2,0"))
    for name, tensor in after.items():
        assert tensor == before[name.replace("blk.0", "blk.2").replace("blk.1", "blk.0")]


def test_the_way_back_from_blocks_and_what_they_cost(tmp):
    model = make("llama", tmp / "model")
    small = made(tmp / "model", "q4_k_m")
    assert "--dequantize" in refused(small, "--like", tmp / "model")
    run("convert", small, tmp / "back", "--dequantize", "f32", "--like", tmp / "model")
    back = type(model).from_pretrained(tmp / "back", dtype=torch.float32)
    oracle = type(model).from_pretrained(
        tmp, gguf_file=small.name, config=back.config, dtype=torch.float32
    )
    for name, value in back.state_dict().items():
        if name.endswith("weight"):
            assert torch.equal(value, oracle.state_dict()[name]), name
    report = json.loads(run("diff", tmp / "model", small, "--json", code=1).stdout)
    (query,) = [it for it in report["retyped"] if it["name"] == "blk.0.attn_q.weight"]
    before, after = (it.model.layers[0].self_attn.q_proj.weight for it in (model, oracle))
    assert query["relative_l2"] == pytest.approx(((after - before).norm() / before.norm()).item())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "rope.freq_base"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}, "factor"),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}, "other factors"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4}, "head_count"),
        ({}, "<new>"),
    ],
)
def test_the_way_back_needs_the_same_model(tmp, settings, words):
    make("llama", tmp / "base")
    make("llama", tmp / "tuned", **settings)
    if not settings:
        (tmp / "tuned/added_tokens.json").write_text('{"<new>": 500}')
    assert words in refused(made(tmp / "tuned"), "--like", tmp / "base")


@pytest.mark.parametrize(
    ("name", "change"),
    [("qwen2", "qwen2.rope.scaling.type=linear"), ("gemma3", "gemma3.final_logit_softcapping=0.5")],
)
def test_the_way_back_compares_every_kind_of_key(tmp, name, change):
    make(name, tmp / "base")
    tuned = made(tmp / "base", None, "--set-metadata", change)
    assert f"is {change.split('=')[1]} in the GGUF" in refused(tuned, "--like", tmp / "base")


def test_edits_that_would_be_lost_or_leave_another_model(tmp):
    make("llama", tmp / "model")
    for source, first in [(made(tmp / "model"), []), (tmp / "model", ["--quantize", "q8_0"])]:
        for glob in ["output.weight", "blk.1.*", "*.bias"]:
            assert "would lack" in refused(source, *first, "--drop", glob, out="x.gguf")
        said = refused(source, *first, "--set-config", "rms_norm_eps=0.1", out="x.gguf")
        assert "--set-metadata" in said
    longer = made(tmp / "model", "q8_0", "--set-config", "max_position_embeddings=999")
    assert keys(longer)["llama.context_length"][1] == 999
    fewer = ["--drop", "blk.1.*", "--set-metadata", "llama.block_count=1"]
    assert tensors(made(longer, None, *fewer, name="1.gguf")) == tensors(
        made(longer, None, "--layers", "0", name="2.gguf")
    )


def test_an_adapter_replaces_all_templates_and_keeps_the_stop_tokens(tmp):
    base = make("qwen3", tmp / "model")
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp / "adapter")
    vocabularies.save("qwen2", tmp / "adapter")
    (tmp / "adapter/chat_template.jinja").write_text("new")
    old = made(tmp / "model", None, "--set-metadata=tokenizer.chat_template.x=old", name="a.gguf")
    found = keys(made(old, None, "--lora", tmp / "adapter"))
    assert [it for key, (_, it) in found.items() if "template" in key] == ["new"]
    assert found["tokenizer.ggml.eot_token_id"] == keys(old)["tokenizer.ggml.eot_token_id"]


@pytest.mark.parametrize(
    ("name", "of_gguf", "of_model", "words"),
    [
        ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma3", {"sliding_window_pattern": 3}, {}, "sliding window"),
        ("gemma3", {}, {"sliding_window_pattern": 3}, "sliding window"),
    ],
)
def test_the_way_back_compares_what_has_no_key(tmp, name, of_gguf, of_model, words):
    make(name, tmp / "tuned", **of_gguf)
    make(name, tmp / "base", **of_model)
    assert words in refused(made(tmp / "tuned"), "--like", tmp / "base")


def test_the_way_back_keeps_metadata_that_was_set(tmp):
    make("llama", tmp / "model")
    out = converted(made(tmp / "model"), "--set-metadata", "k=v", "--like", tmp / "model")
    assert metadata_of(out / "model.safetensors") == {"k": "v", "format": "pt"}


def test_taking_from_a_gguf(tmp):
    oracle = make("llama", tmp / "model", torch.float32)
    edits = ["--drop", "*.q_proj.*", "--take", made(tmp / "model", "f32")]
    assert_loads_as(converted(tmp / "model", *edits), oracle)


def test_what_is_taken_from_a_gguf_fits_the_source(tmp):
    make("llama", tmp / "model")
    coded = made(tmp / "model", "q8_0")
    out = converted(tmp / "model", "--take", coded, "--only", "*.q_proj.weight")
    assert {dtype for dtype, _, _ in contents(out).values()} == {"BF16"}
    again = made(coded, None, "--drop", "token_embd.weight", "--take", coded, name="again.gguf")
    assert tensors(again) == tensors(coded)
    shard = shutil.copy(coded, tmp / "m-00002-of-00003.gguf")
    assert "one shard" in refused(tmp / "model", "--force", out=shard.name)


def test_a_count_of_layers_that_the_tensors_do_not_have(tmp):
    make("llama", tmp / "model")
    said = refused(made(tmp / "model"), "--set-metadata", "llama.block_count=1", out="x.gguf")
    assert "--layers" in said


@needs_llama
def test_the_way_back_from_a_setting_that_only_the_converter_records(tmp):
    rope = {"rope_type": "yarn", "beta_fast": 16.0, **STRETCHED}
    oracle = make("qwen2", tmp / "model", torch.float32, rope_parameters=rope)
    theirs = convert(tmp / "model", tmp / "theirs.gguf", "f32", "qwen2")
    assert_loads_as(converted(theirs, "--like", tmp / "model"), oracle)
