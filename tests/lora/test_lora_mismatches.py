"""Bases and adapters that would give a wrong model without a word."""

import json
import math
import os
import shutil

import peft
import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save
from support import contents, run, write
from support.folders import refused
from support.lora import assert_merged, train
from support.servers.web import Reply
from support.strace import killed

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

LAYER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYER | {"vocab_size": 16, "num_key_value_heads": 2}
EYES = LAYER | {"image_size": 8, "patch_size": 4}


def bert_and_gpt2():
    halves = t.BertConfig(**TEXT), t.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=16)
    return t.EncoderDecoderModel(t.EncoderDecoderConfig.from_encoder_decoder_configs(*halves))


def neox():
    return t.GPTNeoXForCausalLM(t.GPTNeoXConfig(**TEXT))


def llava():
    parts = {"vision_config": t.CLIPVisionConfig(**EYES), "text_config": t.LlamaConfig(**TEXT)}
    return t.LlavaForConditionalGeneration(t.LlavaConfig(**parts))


def gemma3():
    parts = {"vision_config": EYES, "text_config": TEXT | {"head_dim": 4}}
    return t.Gemma3ForConditionalGeneration(t.Gemma3Config(**parts, mm_tokens_per_image=4))


def qwen2_vl():
    eyes = {"depth": 1, "embed_dim": 8, "hidden_size": 8, "num_heads": 2}
    return t.Qwen2VLForConditionalGeneration(t.Qwen2VLConfig(text_config=TEXT, vision_config=eyes))


def mamba():
    return t.MambaForCausalLM(t.MambaConfig(hidden_size=8, num_hidden_layers=1, vocab_size=16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "targets", "to_save"),
    [
        (bert_and_gpt2, ["query", "value", "c_attn", "c_proj"], None),
        (neox, ["query_key_value", "lm_head"], None),
        (neox, ["query_key_value"], ["lm_head"]),
        (llava, ["q_proj"], ["lm_head", "multi_modal_projector"]),
        (gemma3, ["gate_proj", "q_proj"], None),
        (qwen2_vl, ["q_proj", "qkv"], None),
        (mamba, ["in_proj"], ["embeddings"]),
    ],
)
def test_models_that_load_otherwise_than_they_are_stored(tmp, make, targets, to_save):
    torch.manual_seed(0)
    model = make()
    model.save_pretrained(tmp / "base")
    before = {name: each.clone() for name, each in model.state_dict().items()}
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=to_save)
    adapted = peft.get_peft_model(model, config)
    train(adapted)
    adapted.save_pretrained(tmp / "adapter")
    run("convert", tmp / "base", tmp / "out", "--lora", tmp / "adapter")
    found = type(model).from_pretrained(tmp / "out").state_dict()
    assert_merged(found, adapted.merge_and_unload().state_dict(), before)


def adapter_in(folder, whole=None, up=1.0, **settings):
    """It adds 8 to each value of `model.q.weight`."""
    factors = {
        "model.q.lora_A.weight": torch.ones(2, 4),
        "model.q.lora_B.weight": torch.full((4, 2), up),
    }
    tensors = {f"base_model.model.{name}": each for name, each in (factors | (whole or {})).items()}
    write(folder / "adapter_model.safetensors", save(tensors))
    write(folder / "adapter_config.json", json.dumps({"r": 2, "lora_alpha": 8} | settings).encode())
    return folder


@pytest.fixture
def base(tmp):
    tensors = {"model.q.weight": torch.ones(4, 4), "model.embed_tokens.weight": torch.ones(3, 4)}
    write(tmp / "base/config.json", b'{"model_type": "llama", "vocab_size": 3}')
    return write(tmp / "base/model.safetensors", save(tensors)).parent


def value(folder):
    [only] = load_file(folder / "model.safetensors")["model.q.weight"].unique().tolist()
    return only


@pytest.mark.parametrize(
    ("whole", "said"),
    [
        ({"model.stray.weight": torch.ones(4)}, "match nothing"),
        ({"model.embed_tokens.weight": torch.ones(3, 4, dtype=torch.int32)}, "I32"),
    ],
)
def test_a_saved_module_has_to_fit(tmp, base, whole, said):
    adapter = adapter_in(tmp / "adapter", whole, modules_to_save=["norm", "embed_tokens"])
    assert said in refused(base, "--lora", adapter)


def test_limits_keep_a_head_tied(tmp, base):
    adapter = adapter_in(
        tmp / "a", {"lm_head.weight": torch.ones(3, 4)}, modules_to_save=["lm_head"]
    )
    run("convert", base, tmp / "out", "--lora", adapter, "--only", "*.q.*")
    assert contents(tmp / "out").keys() == contents(base).keys()


def test_a_config_that_cannot_be_read_is_not_a_missing_one(tmp, base, web):
    adapter = adapter_in(web.folder)
    web.tamper = lambda request, _: Reply(400) if request.path.endswith(".json") else None
    address = f"{web.url}/adapter_model.safetensors"
    assert "400" in run("info", base, "--lora", address, "--weight", ".5", code=1).stderr
    (adapter / "adapter_config.json").unlink()
    assert "as --alpha" in refused(base, "--lora", adapter)
    run("convert", base, tmp / "out", "--lora", adapter, "--alpha", "2", "--weight", "-.25")
    assert value(tmp / "out") == 0.5
    (adapter / "adapter_config.json").symlink_to("gone")
    assert "adapter_config.json" in refused(base, "--lora", adapter, "--alpha", "1")


def test_settings_as_people_write_them(tmp, base):
    run("convert", base, tmp / "out", "--lora", adapter_in(tmp / "a", r=2.0, loss=float("nan")))
    assert value(tmp / "out") == 9
    assert '"lora_alpha"' in refused(base, "--lora", adapter_in(tmp / "a", lora_alpha="8"))


def test_a_whole_tensor_that_undoes_an_earlier_merge_is_refused(tmp, base):
    first = adapter_in(tmp / "first")
    second = adapter_in(tmp / "second", {"model.q.weight": torch.zeros(4, 4)})
    assert "would undo" in refused(base, "--lora", first, "--lora", second)
    assert run("info", base, "--cast", "f16", "--lora", second, "--lora", first).stderr == ""


@pytest.mark.parametrize("up", [float("nan"), 3e38])
def test_a_diverged_adapter_does_not_destroy_its_base(tmp, base, up):
    adapter = adapter_in(tmp / "adapter", up=up)
    said = run("convert", base, base, "--lora", adapter, code=1).stderr
    assert '"model.q.weight" would become infinite or NaN' in said
    assert ("diverged" in said) == math.isnan(up)
    assert value(base) == 1


def test_an_empty_or_untrained_adapter_is_named(tmp, base):
    untrained = adapter_in(tmp / "untrained", up=0.0)
    assert "untrained" in run("convert", base, tmp / "out", "--lora", untrained).stderr
    assert value(tmp / "out") == 1
    ungathered = adapter_in(tmp / "ungathered", {"model.q.lora_A.weight": torch.ones(0)})
    assert "ZeRO-3" in refused(base, "--lora", ungathered)
    write(ungathered / "adapter_model.safetensors", save({}))
    assert "it is empty" in refused(base, "--lora", ungathered)


def test_nothing_outdated_stays_beside_the_weights(tmp, base):
    adapter = adapter_in(tmp / "adapter", {"model.embed_tokens.weight": torch.ones(5, 4)})
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    # A copy of the merged adapter would be applied twice.
    run("convert", base, tmp / "out", "--lora", adapter)
    assert sorted(os.listdir(tmp / "out")) == ["config.json", "model.safetensors"]
    assert value(tmp / "out") == 9
    file = base / "model.safetensors"
    before = file.read_bytes()
    for given in (base, adapter):
        said = run("convert", file, file, "--lora", given, code=1).stderr
        assert "error: adapter_config.json would stay" in said
    for name in os.listdir(adapter):
        (base / name).unlink()
    said = run("convert", file, file, "--lora", adapter, code=1).stderr
    assert "error: config.json would stay" in said
    assert file.read_bytes() == before


def test_another_path_to_the_adapter_does_not_merge_it_twice(tmp, base):
    adapter = adapter_in(tmp / "adapter")
    killed("convert", base, base, "--lora", adapter, at=1, call="write")
    said = run(
        "convert", base, base, "--lora", adapter / "adapter_model.safetensors", code=1
    ).stderr
    assert "had already changed" in said
    assert value(base) == 9


def test_a_partner_that_looks_like_the_source_is_not_replaced(tmp, base):
    source, other = base / "model.safetensors", tmp / "other.safetensors"
    shutil.copy(source, other)
    os.utime(other, ns=(0, source.stat().st_mtime_ns))
    assert "mixes in" in run("convert", source, other, "--blend", other, "--force", code=1).stderr


def test_only_a_missing_variant_falls_back(tmp, base):
    other = shutil.copytree(base, tmp / "other")
    shutil.copy(base / "model.safetensors", base / "model.fp16.safetensors")
    run("info", base, "--variant", "fp16", "--blend", other)
    write(other / "model.fp16.safetensors", b"cut short")
    assert "model.fp16" in run("info", base, "--variant", "fp16", "--blend", other, code=1).stderr


@pytest.mark.parametrize("out", ["out", "out.safetensors"])
def test_a_config_that_cannot_be_read_is_not_taken_to_be_absent(tmp, out):
    """Only the config tells that this square weight is stored transposed."""
    write(tmp / "base/model.safetensors", save({"h.0.attn.c_proj.weight": torch.zeros(2, 2)}))
    write(tmp / "base/README.md", b"A companion that can be read.")
    (tmp / "base/config.json").symlink_to("config.json")
    factors = {f"h.0.attn.c_proj.lora_{each}.weight": torch.eye(2) for each in "AB"}
    write(tmp / "adapter.safetensors", save(factors))
    edit = ["--lora", tmp / "adapter.safetensors", "--weight", "1"]
    assert "config.json" in run("convert", tmp / "base", tmp / out, *edit, code=1).stderr
    assert not (tmp / out).exists()


@pytest.mark.parametrize("source", ["base", "base/model.safetensors"])
@pytest.mark.parametrize("out", ["out", "out.safetensors"])
def test_a_head_that_one_adapter_unties_stays_untied_for_the_next(tmp, source, out):
    ones = torch.ones(4, 2)
    write(
        tmp / "base/model.safetensors",
        save({"embed_tokens.weight": ones, "lm_head.weight": ones.clone()}),
    )
    write(tmp / "base/config.json", b'{"tie_word_embeddings": true}')
    on_embedding = {
        "base_model.model.embed_tokens.lora_embedding_A": torch.ones(1, 4),
        "base_model.model.embed_tokens.lora_embedding_B": torch.ones(2, 1),
    }
    with_head = on_embedding | {"base_model.model.lm_head.weight": 7 * ones}
    for name, tensors, saved in [("first", with_head, ["lm_head"]), ("second", on_embedding, [])]:
        write(tmp / name / "adapter_model.safetensors", save(tensors))
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "modules_to_save": saved}
        write(tmp / name / "adapter_config.json", json.dumps(config).encode())
    run("convert", source, out, "--lora", "first", "--lora", "second", cwd=tmp)
    merged = load_file(tmp / "out/model.safetensors" if out == "out" else tmp / out)
    assert torch.equal(merged["lm_head.weight"], 7 * ones)
    assert torch.equal(merged["embed_tokens.weight"], 3 * ones)


def test_a_diverged_whole_tensor_does_not_destroy_its_base(tmp, base):
    whole = {"model.embed_tokens.weight": torch.full((3, 4), torch.nan)}
    adapter = adapter_in(tmp / "adapter", whole, modules_to_save=["embed_tokens"])
    assert "diverged" in run("convert", base, base, "--lora", adapter, code=1).stderr
    assert value(base) == 1


def test_a_frozen_copy_does_not_undo_the_merge_of_an_earlier_command(tmp, base):
    adapter = adapter_in(tmp / "adapter", {"model.q.base_layer.weight": torch.ones(4, 4)})
    run("convert", base, tmp / "once", "--lora", adapter)
    assert "another base" in refused(tmp / "once", "--lora", adapter)
    undo = ["--lora", adapter, "--weight=-1", "--except", "*.base_layer.weight"]
    run("convert", tmp / "once", tmp / "undone", *undo)
    assert value(tmp / "undone") == 1


def test_factors_from_a_model_in_memory_need_an_alpha(tmp, base):
    factors = {f"model.q.lora_{each}.weight": torch.eye(4) for each in "AB"}
    assert "--alpha" in refused(base, "--lora", write(tmp / "a.safetensors", save(factors)))
