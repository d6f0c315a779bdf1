"""--quantize, against each scheme's own library and transformers' loaders."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, compressors, run
from support.compressors import PRESETS, SCHEMES
from support.folders import config_of, converted, refused
from support.models import TOKENS, logits, saved, wide

MIXTURE = {"num_local_experts": 2, "num_experts_per_tok": 2}
LEFT = ["lm_head", "model.embed_tokens"]
#: The most that logits may differ from those of the dequantized model, as a share of their spread.
#: fp8-dynamic rounds activations too, and some loaders compute in BF16.
TOLERANCE = {"fp8": 1e-4, "fp8-dynamic": 0.15, "nvfp4a16": 0.03, "nf4": 0.03}


def both(source, scheme, left=LEFT):
    """Our folder and the library's."""
    ours, theirs = source.with_name("ours"), source.with_name("theirs")
    run("convert", source, ours, "--quantize", scheme, "--allow", "mismatch")
    compressors.quantize(source, theirs, scheme, left + ["score"] * (scheme == "nf4"))
    return ours, theirs


def awkward(model):
    """It gets a block of zeros, negative zeros, an outlier, and values halfway between codes."""
    weight = model.model.layers[0].self_attn.o_proj.weight.data
    weight[3], weight[5, 7] = -0.0, 40.0
    weight[9] = (torch.arange(128) % 16 - 7.5) / 8
    model.model.layers[1].mlp.up_proj.weight.data[128:] = 0
    return model


def assert_equal_tensors(ours, theirs):
    ours, theirs = (load_file(it / "model.safetensors") for it in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for name, found in ours.items():
        expected = theirs[name]
        # torch takes the mean of the scales in F32, and looks their codes up in a table on a CPU.
        if "quant_state" in name:
            found, expected = (json.loads(bytes(it.tolist())) for it in (found, expected))
            assert found == expected | {"nested_offset": pytest.approx(expected["nested_offset"])}
        elif name.endswith(".nested_absmax"):
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
        elif name.endswith(".absmax"):
            steps = (found.int() - expected.int()).abs()
            assert found.shape == expected.shape
            assert steps.max() <= 2
            assert (steps > 0).float().mean() < 0.02
        else:
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
            assert torch.equal(*(it.flatten().view(torch.uint8) for it in (found, expected))), name


@pytest.mark.parametrize("scheme", SCHEMES)
def test_from_f32_tensors_and_config_are_the_librarys(tmp, scheme):
    ours, theirs = both(saved(awkward(wide()), tmp / "model"), scheme)
    assert_equal_tensors(ours, theirs)
    if scheme != "fp8-comfy":
        parse = transformers.quantizers.AutoQuantizationConfig.from_dict
        found, expected = (parse(config_of(it)["quantization_config"]) for it in (ours, theirs))
        assert json.dumps(found.to_dict()) == json.dumps(expected.to_dict())


def test_experts_share_global_scales_as_the_librarys_do(tmp):
    source = saved(wide("MixtralForCausalLM", **MIXTURE), tmp / "model")
    assert_equal_tensors(*both(source, "nvfp4a16", [*LEFT, "re:.*gate$"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_from_16_bits_the_error_is_no_larger(tmp, scheme, dtype):
    source = saved(wide().to(dtype), tmp / "model")
    original = load_file(source / "model.safetensors")

    def error(folder):
        run("convert", folder, folder.with_suffix(".sft"), "--dequantize", "f32")
        plain = load_file(folder.with_suffix(".sft"))
        return sum((plain[k].double() - v.double()).square().sum() for k, v in original.items())

    ours, theirs = map(error, both(source, scheme))
    # Where only a scale's last bit differs, chance decides which is the smaller.
    assert ours <= theirs * (1.001 if scheme == "nvfp4a16" else 1.000001)


def assert_runs_as_dequantized(folder, scheme, kind):
    dtype = torch.bfloat16 if scheme == "nvfp4a16" else torch.float32
    model, report = kind.from_pretrained(folder, output_loading_info=True, dtype=dtype)
    assert not any(report.values()), report
    run("convert", folder, folder.with_name("plain"), "--dequantize", "f32")
    expected = logits(kind.from_pretrained(folder.with_name("plain")))
    error = (logits(model) - expected).std() / expected.std()
    assert error < TOLERANCE.get(scheme, 1e-4)
    run("check", folder)
    return expected


MODELS = {
    "dense": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "mixture": ("MixtralForCausalLM", MIXTURE),
    "stacked": ("GptOssForCausalLM", MIXTURE | {"head_dim": 64}),
    "llama4": (
        "Llama4ForCausalLM",
        {"num_local_experts": 1, "intermediate_size_mlp": 128, "head_dim": 64},
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("scheme", ["fp8", *PRESETS, "nf4"])
def test_transformers_runs_it(tmp, scheme, name):
    kind, settings = MODELS[name]
    model = wide(kind, **settings)
    source = saved(model, tmp / "model")
    if (scheme, name) == ("nvfp4a16", "mixture"):
        assert (
            "global scales"
            in run("convert", source, tmp / "out", "--quantize", scheme, code=1).stderr
        )
        # Once transformers gets this right, the refusal can go.
        with pytest.raises(AssertionError):
            assert_runs_as_dequantized(
                both(source, scheme, [*LEFT, "re:.*gate$"])[1], scheme, type(model)
            )
        return
    found = assert_runs_as_dequantized(converted(source, "--quantize", scheme), scheme, type(model))
    assert 0 < (found - logits(model)).std() < (0.5 if "4" in scheme else 0.2) * found.std()


@pytest.mark.parametrize("left", ["*.experts.*", "*.1.*.experts.*", "*.self_attn.*"])
@pytest.mark.parametrize("scheme", ["fp8", "fp8-dynamic", "w4a16"])
def test_transformers_runs_a_part_of_a_mixture_quantized(tmp, scheme, left):
    model = wide("MixtralForCausalLM", **MIXTURE)
    source, edits = saved(model, tmp / "model"), ["--quantize", scheme, "--except", left]
    if scheme == "w4a16" and "experts" in left:
        assert "only for vLLM" in refused(source, *edits)
        with pytest.raises(RuntimeError, match="conversion"):
            type(model).from_pretrained(converted(source, *edits, "--allow", "mismatch"))
    else:
        assert_runs_as_dequantized(converted(source, *edits), scheme, type(model))


def test_nf4_takes_conv1d_and_any_width(tmp):
    model = wide("GPT2LMHeadModel", hidden_size=33, num_attention_heads=3)
    out = converted(saved(model, tmp / "model"), "--quantize", "nf4")
    found = assert_runs_as_dequantized(out, "nf4", type(model))
    assert 0 < (found - logits(model)).std() < 0.3 * found.std()


@pytest.mark.parametrize("scheme", ["w8a16", "nf4"])
def test_it_loads_with_another_head_or_none(tmp, scheme):
    model = wide(tie_word_embeddings=True)
    for name, stored, kind in [
        ("bare", model.model, type(model)),
        ("whole", model, type(model.model)),
    ]:
        edits = ["--quantize", scheme, "--except", "*layers.0.*"]
        run("convert", saved(stored, tmp / name), tmp / f"{name}-out", *edits)
        loaded, report = kind.from_pretrained(tmp / f"{name}-out", output_loading_info=True)
        assert not any(report.values()), report
        found, expected = (
            it(TOKENS, output_hidden_states=True).hidden_states[-1] for it in (loaded, model)
        )
        assert (found - expected).std() < 0.2 * expected.std()


def test_a_part_of_the_sweep(tmp):
    classes = ["Gemma3ForConditionalGeneration", "Qwen3NextForCausalLM", "NomicBertForMaskedLM"]
    words = [
        "-m",
        "support.sweep",
        "--jobs",
        "quantize",
        "--json",
        tmp / "sweep.json",
        *classes,
        "T5ForConditionalGeneration",
    ]
    done = subprocess.run(
        [sys.executable, *words], cwd=ROOT / "tests", capture_output=True, text=True
    )
    report = json.loads((tmp / "sweep.json").read_text())
    verdicts = [[it["verdict"] for it in jobs.values()] for jobs in report.values()]
    assert verdicts == [["right"] * 3] * 2 + [["right", "refused", "right"]] * 2, done.stdout
