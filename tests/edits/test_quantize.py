"""What --quantize takes, says and refuses. tests/compressors has the oracles."""

import json
import pickle
import re

import pytest
import safetfs
import torch
from safetensors.torch import load_file, save_file
from support import contents, run, shell
from support.folders import change_config, config_of, converted, refused
from support.models import logits, saved, wide
from support.tiny_models import build

pytestmark = pytest.mark.slow

#: Each scheme's usual error on normal values.
ERRORS = {"fp8": 0.0265, "fp8-dynamic": 0.026, "w8a16": 0.0064, "w4a16": 0.11}
ERRORS |= {"nvfp4a16": 0.095, "nf4": 0.092, "fp8-comfy": 0.0265}
WEIGHT = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def source(tmp):
    return saved(wide(), tmp / "model")


def quantized_in(folder):
    names = contents(folder)
    return {it.split(".weight")[0] for it in names if re.search("scale(_inv)?$|absmax$", it)}


def with_weight(source, change):
    tensors = load_file(source / "model.safetensors")
    change(tensors[WEIGHT])
    save_file(tensors, source / "model.safetensors")
    return tensors


def to_folder(scheme):
    return ["--quantize", scheme, *(["--allow", "mismatch"] if scheme == "fp8-comfy" else [])]


@pytest.mark.parametrize("scheme", ERRORS)
def test_it_says_the_error_that_it_has(tmp, source, scheme):
    original = with_weight(source, lambda it: it.zero_())
    said = run("convert", source, tmp / "out", *to_folder(scheme), "--json").stdout
    plain = safetfs.Checkpoint(tmp / "out").dequantize("f32").load()
    layers = [it for it in original if "_proj" in it]
    errors = {it: (plain[it] - original[it]).norm() for it in layers}
    assert errors.pop(WEIGHT) == 0
    shares = {name: float(it / original[name].norm()) for name, it in errors.items()}
    whole = (
        torch.stack([*errors.values()]).norm()
        / torch.cat([original[it].flatten() for it in layers]).norm()
    )
    assert whole == pytest.approx(ERRORS[scheme], rel=0.05)
    report = json.loads(said)["quantized"]
    assert report.pop("worst_tensor").removesuffix("_packed") == max(shares, key=shares.get)
    assert report == {
        "weights": 14,
        "error": pytest.approx(float(whole), rel=1e-3),
        "worst_error": pytest.approx(max(shares.values()), rel=1e-3),
    }


@pytest.mark.parametrize("scheme", ERRORS)
def test_values_that_are_not_finite_or_next_to_nothing(source, scheme):
    with_weight(source, lambda it: it.mul_(1e-39))
    plain = safetfs.Checkpoint(source).quantize(scheme).dequantize("f32")
    assert abs(plain[WEIGHT].numpy()).max() < 1e-38
    for value in float("nan"), float("-inf"):
        with_weight(source, lambda it, value=value: it[100, 200].fill_(value))
        said = refused(source, *to_folder(scheme), "--allow", "non-finite")
        assert f'"{WEIGHT}" has infinite or NaN' in said


def test_a_mount_python_shards_and_a_change_in_place_agree(tmp, source, mount):
    edits = ["--quantize", "nvfp4a16", "--except", "*.0.mlp.*"]
    said = run("convert", source, tmp / "out", *edits).stderr
    assert re.search(r"quantized 11 weights: the error is 9\.\d\d% .* in .model\.layers", said)
    edited = safetfs.Checkpoint(source).quantize("NVFP4A16", exclude="*.0.mlp.*")
    pickle.loads(pickle.dumps(edited)).save(tmp / "shards", "10KB")
    shell(f"cp -r {mount(source, *edits)}/model {tmp}/copied; cp -r {source} {tmp}/own")
    run("convert", tmp / "own", tmp / "own", *edits)
    for name in "shards", "copied", "own":
        assert contents(tmp / name) == contents(tmp / "out")
        assert config_of(tmp / name) == config_of(tmp / "out")


def test_only_what_is_written_counts(tmp, source, mount):
    there_and_back = ["--quantize", "fp8-comfy", "--dequantize", "f32"]
    point = mount(
        source, "--output", tmp / "out", *there_and_back, "--quantize", "nf4", "--layers", "1"
    )
    assert re.search(
        r"quantized 7 weights: the error is 9\..*layers\.0", run("unmount", point).stderr
    )


def test_a_name_that_ends_as_that_of_a_layer_that_is_left(tmp, source):
    prediction = [
        "--rename",
        r"^model\.layers\.1",
        "mtp.layers.0",
        "--set-config",
        "num_hidden_layers=1",
    ]
    out = converted(source, *prediction, "--quantize", "fp8", "--except", "model.layers.0.*")
    left = config_of(out)["quantization_config"]["modules_to_not_convert"]
    assert len(quantized_in(out)) == 7
    assert not any(it.endswith(tuple(left)) for it in quantized_in(out))


def test_fused_experts_are_split_and_transformers_runs_them(tmp):
    model = wide("MixtralForCausalLM", num_local_experts=2)
    out = converted(saved(model, tmp / "model", save_original_format=False), "--quantize", "fp8")
    assert len(quantized_in(out)) == 2 * (4 + 2 * 3)
    left = config_of(out)["quantization_config"]["modules_to_not_convert"]
    assert {"model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate"} < set(left)
    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert (logits(loaded) - logits(model)).std() < 0.1 * logits(model).std()
    assert "loaders join" in refused(tmp / "model", "--quantize", "fp8", "--except", "*experts.1.*")


def test_what_is_taken_and_left(tmp):
    source = saved(build("LlavaForConditionalGeneration"), tmp / "model")
    taken = quantized_in(out := converted(source, "--quantize", "fp8-dynamic"))
    assert len(taken) == 6 * 7
    assert all(it.startswith("language_model.model.layers.") for it in taken)
    left = config_of(out)["quantization_config"]["ignore"]
    assert {"lm_head", "language_model.lm_head", "model.multi_modal_projector.linear_1"} < set(left)
    run(
        "convert",
        source,
        tmp / "tower",
        "--quantize",
        "nf4",
        "--only",
        "*.fc1.*",
        "--only",
        "*lm_head*",
    )
    assert len(quantized_in(tmp / "tower")) == 6 + 1
    assert "embeddings" in refused(source, "--quantize", "nf4", "--only", "*embed_tokens*")
    assert "loaders join" in refused(source, "--quantize", "nf4", "--except", "*.k_proj.*")
    assert "no tensor matches" in refused(source, "--quantize", "nf4", "--except", "lm_heat")


def test_widths_that_do_not_divide(tmp):
    source = saved(wide(num_key_value_heads=1, tie_word_embeddings=True), tmp / "model")
    said = run("convert", source, tmp / "out", "--quantize", "fp8").stderr
    assert "whole blocks of 128 by 128" in said
    assert {it.split(".")[-1] for it in quantized_in(tmp / "out")} == {
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    }
    left = config_of(tmp / "out")["quantization_config"]["modules_to_not_convert"]
    assert {"lm_head", "model.layers.1.self_attn.q_proj"} < set(left)
    assert "nothing can be" in refused(source, "--quantize", "fp8", "--only", "*.[qkv]_proj.*")


def test_refusals(tmp, source):
    assert "a folder" in refused(source, "--quantize", "fp8", out="one.safetensors")
    assert "ComfyUI" in refused(source, "--quantize", "fp8-comfy")
    assert "--dequantize" in refused(source, "--quantize", "fp8", "--quantize", "nf4")
    assert "--dequantize" in refused(converted(source, "--quantize", "nf4"), "--quantize", "fp8")
    run("convert", tmp / "out", tmp / "again", "--dequantize", "bf16", "--quantize", "fp8")
    for later in ["--drop", "*.1.*weight_shape"], ["--rename", "_scale", "_factor"]:
        assert "parted" in refused(source, "--quantize", "w4a16", *later)
    assert "--only" in run("info", source, "--quantize", "q8_0", "--only", "*", code=2).stderr
    assert '"w4a16"' in run("convert", source, tmp / "x", "--quantize", "w4a1", code=2).stderr
    change_config(source, without=["model_type"])
    assert "config.json" in refused(source, "--quantize", "w4a16")


def test_the_config_has_to_be_written_and_stay_true(tmp, source):
    assert "no config.json" in refused(source / "model.safetensors", "--quantize", "nf4")
    assert "no config.json" in refused(source, "--quantize", "nf4", "--layers", "0", out="one.sft")
    classifier = saved(wide("LlamaForSequenceClassification"), tmp / "classifier")
    for later in (
        ["--take", classifier, "--only", "score.weight"],
        ["--except", "*.layers.0.*", "--rename", r"^model\.layers\.0", "model.layers.5"],
        ["--except", "*.layers.0.*", "--take", converted(source, "--quantize", "w8a16")],
        ["--only", "*", "--set-config", "tie_word_embeddings=true"],
    ):
        assert "would be wrong" in refused(source, "--quantize", "w8a16", *later)
    with_weight(source, lambda it: it[0].fill_(torch.finfo().min))
    assert "so large" in refused(source, "--quantize", "w4a16")


def test_comfy_takes_only_the_denoiser_of_a_whole_pipeline(tmp):
    layer = "model.diffusion_model.double_blocks.0.img_mlp.0"
    others = ["model.diffusion_model.img_in", "text_encoders.t5.block.0.wo"]
    save_file(
        {f"{it}.weight": torch.randn(5, 7) for it in [layer, *others]}, tmp / "flux.safetensors"
    )
    run("convert", tmp / "flux.safetensors", tmp / "fp8.safetensors", "--quantize", "fp8-comfy")
    assert quantized_in(tmp / "fp8.safetensors") == {layer}
