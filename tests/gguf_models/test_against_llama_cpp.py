"""GGUFs that safetfs makes, beside those from llama.cpp's converter and llama-quantize."""

import functools
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import DISTIL, real_model, run
from support.folders import change_config
from support.llama_cpp import convert, llama, needs_llama, quantize, tokens, vocabularies
from support.llama_cpp.models import (
    MODELS,
    TOKENIZER_OF,
    assert_runs_as,
    differing,
    keys,
    made,
    make,
    tensors,
)

pytestmark = [needs_llama, pytest.mark.slow]

TYPES = """F32 F16 BF16 Q8_0 Q6_K Q5_K_M Q5_K_S Q5_0 Q4_K_M Q4_K_S Q4_0 IQ4_XS IQ4_NL Q3_K_L Q3_K_M
    Q3_K_S Q2_K MXFP4_MOE""".split()  # noqa: SIM905
#: What llama.cpp does not read, or works out from other keys.
NOT_READ = (
    "general.",
    "quantize.imatrix.",
    "tokenizer.ggml.add_sep_token",
    "qwen35.attention.recurrent_layers",
    "qwen35moe.attention.recurrent_layers",
    "qwen35moe.feed_forward_length",
)
#: What the converter sometimes leaves to llama.cpp's defaults.
ADDED = "key_length value_length freq_base add_bos_token add_eos_token add_space_prefix"
ADDED += " unknown_token_id eot_token_id"


def assert_equal_files(ours, theirs):
    found, expected = tensors(ours), tensors(theirs)
    assert list(found) == list(expected)
    for name in differing(found, expected):
        # These come from a power and an exponential, whose last bit depends on the library.
        assert name == "rope_freqs.weight" or name.endswith(".ssm_a")
        assert found[name][:2] == expected[name][:2]
        values = [np.frombuffer(it[name][2], np.float32) for it in (found, expected)]
        np.testing.assert_allclose(*values, rtol=1e-6)
    found, expected = keys(ours), keys(theirs)
    for key in ["architecture", "file_type", "quantization_version"]:
        assert found[f"general.{key}"] == expected[f"general.{key}"]
    for key in differing(found, expected):
        is_added = key not in expected and key.endswith(tuple(ADDED.split()))
        assert is_added or key.startswith(NOT_READ), (key, found.get(key), expected.get(key))


def imatrix_of(file, *options):
    text, out = file.with_name("text.txt"), file.with_name("imatrix.gguf")
    text.write_text("".join(vocabularies.corpus())[:400])
    llama("imatrix", "-m", file, "-f", text, "-o", out, "-c", 32, "--chunks", 2, "-t", 1, *options)
    return out


@pytest.mark.parametrize("name", MODELS)
def test_an_architecture(tmp, name):
    model = make(name, tmp / "model")
    assert_runs_as(made(tmp / "model", "f32"), model)
    plain = convert(tmp / "model", tmp / "theirs.gguf", "bf16", TOKENIZER_OF[name])
    assert_equal_files(made(tmp / "model", "q4_k_m"), quantize(plain, "Q4_K_M"))
    imatrix = ["--imatrix", imatrix_of(plain)]
    assert_equal_files(made(tmp / "model", "q3_k_m", *imatrix), quantize(plain, "Q3_K_M", *imatrix))

    # The way back rounds nothing either.
    run("convert", made(tmp / "model"), tmp / "back", "--like", tmp / "model")
    back, report = type(model).from_pretrained(tmp / "back", output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(back.float().state_dict(), model.state_dict(), rtol=1e-6, atol=1e-7)
    run("diff", tmp / "model", tmp / "ours.gguf")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @functools.cache
    def source(name, **settings):
        folder = tmp_path_factory.mktemp(name)
        make(name, folder / "model", **settings)
        plain = convert(folder / "model", folder / "theirs.gguf", "bf16", TOKENIZER_OF[name])
        return folder / "model", plain, imatrix_of(plain, "--process-output")

    return source


@pytest.mark.parametrize("kind", TYPES)
def test_a_type(sources, kind):
    """The mixes go by eighths of the layers. Rows of 96 are too short for K-quants."""
    name = "mixtral" if kind == "MXFP4_MOE" else "llama"
    settings = {"num_hidden_layers": 8, "num_key_value_heads": 1, "intermediate_size": 96}
    model, plain, imatrix = sources(name, **settings)
    for options in [[], ["--imatrix", imatrix]]:
        assert_equal_files(made(model, kind, *options), quantize(plain, kind, *options))


@pytest.mark.parametrize("kind", ["Q4_0", "IQ4_XS", "Q4_K_S", "Q5_K_M", "Q3_K_L", "Q2_K"])
def test_the_mix_for_the_feed_forward_layers(sources, kind):
    model, plain, imatrix = sources("llama", num_hidden_layers=8, head_dim=8)
    options = ["--imatrix", imatrix] * (kind == "Q4_0")
    assert_equal_files(made(model, kind, *options), quantize(plain, kind, *options))


def test_the_older_form_of_an_imatrix(sources, tmp):
    model, plain, _ = sources("llama", num_hidden_layers=8, head_dim=8)
    plain = shutil.copy(plain, tmp / "plain.gguf")
    options = ["--imatrix", imatrix_of(plain, "--output-format", "dat").rename(tmp / "old.dat")]
    assert_equal_files(made(model, "q4_k_s", *options), quantize(plain, "Q4_K_S", *options))


def test_bf16_does_not_pass_through_f16(tmp):
    make("llama", tmp / "model")
    weights = load_file(tmp / "model/model.safetensors")
    weights["lm_head.weight"][0, :2] = torch.tensor([1e-12, 1e12])
    save_file(weights, tmp / "model/model.safetensors")
    for kind, dtype in [(None, torch.bfloat16), ("bf16", torch.bfloat16), ("f32", torch.float32)]:
        expected = weights["lm_head.weight"].to(dtype).view(torch.uint8).numpy().tobytes()
        assert tensors(made(tmp / "model", kind))["output.weight"][2] == expected


def test_the_experts_of_gpt_oss_keep_their_codes(tmp):
    make("gpt_oss", tmp / "model")
    weights = load_file(tmp / "model/model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        shape = (experts, rows, columns // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(119, 122, shape, dtype=torch.uint8)
    save_file(weights, tmp / "model/model.safetensors")
    change_config(tmp / "model", quantization_config={"quant_method": "mxfp4"})
    plain = convert(tmp / "model", tmp / "theirs.gguf", "bf16", "gpt-4o")
    assert differing(tensors(made(tmp / "model")), tensors(plain)) == []
    assert_equal_files(made(tmp / "model", "mxfp4_moe"), quantize(plain, "MXFP4_MOE"))


@pytest.mark.parametrize("name", [*vocabularies.BYTE_LEVEL, "spm", "spm as json", "spm of Mixtral"])
def test_a_tokenizer(tmp, name):
    """Each was trained here, and has a token added, so the converter's hashes know none."""
    make("llama", tmp / "model", num_hidden_layers=1)
    if name in vocabularies.BYTE_LEVEL:
        (tmp / "model/tokenizer.model").unlink()
        vocabularies.save(name, tmp / "model")
    if name == "spm of Mixtral":
        make("mixtral", tmp / "model", num_hidden_layers=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp / "model")
    text = vocabularies.AWKWARD + "".join(vocabularies.corpus()[:20])
    if name != "spm":
        tokenizer.add_tokens(["<tool>"])
        tokenizer.save_pretrained(tmp / "model")
        (tmp / "model/tokenizer.model").unlink(missing_ok=True)
        text += "<tool>" if name.startswith("spm") else "a<tool> b<|start|>c"
    file = made(tmp / "model")
    assert tokens(file, text) == tokenizer(text).input_ids
    assert keys(file)["tokenizer.chat_template"][1] == vocabularies.TEMPLATE


def test_a_real_gpt2_that_the_converter_cannot_take(tmp):
    from huggingface_hub import snapshot_download

    real_model(DISTIL)
    folder = snapshot_download(DISTIL, allow_patterns=["config.json", "model.safetensors", "tok*"])
    run("convert", folder, tmp / "gpt2.gguf")
    assert_runs_as(tmp / "gpt2.gguf", transformers.GPT2LMHeadModel.from_pretrained(folder))
    expected = transformers.AutoTokenizer.from_pretrained(folder)(vocabularies.AWKWARD).input_ids
    assert tokens(tmp / "gpt2.gguf", vocabularies.AWKWARD) == expected


def test_shards(tmp):
    model = make("llama", tmp / "model")
    run("convert", tmp / "model", tmp / "m.gguf", "--quantize", "f32", "--max-shard-size", "2MB")
    first, *others = sorted(tmp.glob("m*.gguf"))
    assert first.name == "m-00001-of-00003.gguf"
    assert all(file.stat().st_size <= 2e6 for file in [first, *others])
    assert_runs_as(first, model)
    assert made(first).read_bytes() == made(tmp / "model", "f32", name="whole.gguf").read_bytes()
    assert "tokenizer.ggml.tokens" not in gguf.GGUFReader(others[0]).fields
