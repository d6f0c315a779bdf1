"""What can be made a GGUF, what is refused, and `gguf/` in a mount."""

import json
import mmap
import re
import subprocess

import pytest
import safetfs
import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import EXAMPLE, bytes_read, run, status
from support.folders import change_config, config_of, refused
from support.gguf_files import save_gguf
from support.llama_cpp import needs_llama, program, tokens, vocabularies
from support.llama_cpp.models import assert_runs_as, keys, made, make
from support.lora import train

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def model(tmp):
    make("llama3", tmp / "model")
    return tmp / "model"


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


def refusal(source, *edits):
    said = refused(source, *edits, out="out.gguf")
    assert "hint: " in said
    return said


@needs_llama
def test_llama_cpp_runs_a_mount_with_an_adapter(tmp, mount):
    tuned = get_peft_model(
        make("qwen3_moe", tmp / "model", torch.float32), LoraConfig(target_modules="all-linear")
    )
    train(tuned)
    tuned.save_pretrained(tmp / "adapter")
    point = mount(tmp / "model", "--lora", tmp / "adapter")
    assert_runs_as(point / "gguf/F32.gguf", tuned)


def test_a_mount_has_what_convert_writes(tmp, mount, model):
    point = mount(model)
    assert len(list((point / "gguf").iterdir())) == 18
    for kind in ["Q4_K_M", "bf16"]:
        expected = made(model, kind).read_bytes()
        with open(point / f"gguf/{kind}.gguf", "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with mapped:
            assert mapped[-70_001:-3] == expected[-70_001:-3]
            assert mapped[:] == expected
        pid = status(point)["pid"]
        before = bytes_read(pid)
        assert (point / f"gguf/{kind}.gguf").read_bytes() == expected
        assert bytes_read(pid) - before < 10_000, "it was computed again"
    safetfs.Checkpoint(model).quantize("BF16").save(tmp / "python.gguf")
    assert (tmp / "python.gguf").read_bytes() == expected


def test_a_mount_says_why_it_has_none(mount):
    (problems,) = (mount(EXAMPLE) / "gguf").iterdir()
    assert problems.name == "problems.txt"
    assert "config.json" in problems.read_text()


@needs_llama
def test_ranks(tmp):
    oracle = make("qwen2", tmp / "model", torch.float32)
    dcp.save({"model": oracle.state_dict()}, checkpoint_id=tmp / "ranks", no_dist=True)
    assert_runs_as(made(tmp / "ranks", None, "--like", tmp / "model"), oracle)


@needs_llama
@pytest.mark.slow
def test_a_quantized_source(tmp):
    import mlx.core as mx

    oracle = make("llama3", tmp / "model", torch.float32)
    weights = mx.load(str(tmp / "model/model.safetensors"))
    for name in [name for name, weight in weights.items() if weight.ndim == 2]:
        parts = mx.quantize(weights[name], group_size=64, bits=4)
        module = name.removesuffix("weight")
        weights |= zip([name, f"{module}scales", f"{module}biases"], parts, strict=True)
        values = mx.dequantize(*parts, group_size=64, bits=4)
        oracle.get_parameter(name).data = torch.tensor(values.tolist())
    mx.eval(weights)
    mx.save_safetensors(str(tmp / "model/model.safetensors"), weights, {"format": "mlx"})
    change_config(tmp / "model", quantization={"group_size": 64, "bits": 4})
    assert "--dequantize bf16" in refusal(tmp / "model")
    assert_runs_as(made(tmp / "model", None, "--dequantize", "f32"), oracle)


def test_unknown_architectures_and_tokenizers(model):
    tokenizer = config_of(model, "tokenizer.json")
    change_config(model, name="tokenizer.json", normalizer={"type": "Lowercase"})
    assert "Lowercase" in refusal(model)
    tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = "[a-z]+"
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "[a-z]+" in refusal(model)
    (model / "tokenizer.json").unlink()
    assert "needs the model's tokenizer.json" in refusal(model)
    assert "'olmo2'" in refusal(change_config(model, model_type="olmo2")).replace('"', "'")


def test_tensors_that_are_left_over_or_missing(model):
    assert QUERY in refusal(model, "--drop", QUERY)
    change_weights(model, lambda weights: weights.update({"value_head.weight": torch.ones(1, 256)}))
    assert "GGUF has no name for" in (said := refusal(model))
    assert "value_head.weight" in said


@pytest.mark.parametrize("kind", [[], ["--quantize", "q4_k_m"], ["--quantize", "f16"]])
@pytest.mark.parametrize("name", [QUERY, "model.norm.weight"])
def test_a_weight_that_is_not_finite(model, name, kind):
    change_weights(model, lambda weights: weights[name].view(-1)[-1].fill_(float("nan")))
    assert ("blk.0.attn_q.weight" if name == QUERY else "output_norm") in refusal(model, *kind)


@pytest.mark.parametrize(("layers", "columns"), [(2, 512), (1, 256), (3, 256)])
def test_an_imatrix_of_another_model(tmp, model, layers, columns):
    sums = {"in_sum2": torch.ones(1, columns).numpy(), "counts": torch.ones(1, 1).numpy()}
    names = [f"blk.{layer}.attn_q.weight" for layer in range(layers)]
    save_gguf(tmp / "i.gguf", {f"{name}.{key}": sums[key] for name in names for key in sums})
    said = refusal(model, "--quantize", "q4_k_m", "--imatrix", tmp / "i.gguf")
    assert "the imatrix is of another model" in said


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("gemma3", ["--layers", "0,5,1,2"], "full attention"),
        ("gemma3", ["--layers", "0-3"], "layers without"),
        ("qwen3_5", ["--layers", "3"], "layers without"),
        ("qwen2", ["--set-config", "rope_parameters.truncate=false"], "truncate"),
        ("gemma2", ["--set-config", "attn_logit_softcapping=null"], "always applies"),
        ("gemma2", ["--set-config", "query_pre_attn_scalar=144"], "query_pre_attn_scalar"),
        ("llama", ["--set-config", 'hidden_act="gelu"'], "hidden_act"),
        ("qwen3_moe", ["--set-config", "norm_topk_prob=false"], "norm_topk_prob"),
    ],
)
def test_what_llama_cpp_would_compute_differently(tmp, name, edit, words):
    make(name, tmp / "model")
    assert "llama.cpp would compute something else" in (said := refusal(tmp / "model", *edit))
    assert words in said


def test_a_rope_setting_that_is_not_read_is_not_lost(tmp, model):
    assert "is rope_parameters.rope_theta" in refusal(model, "--set-config", "rope_theta=5")
    run("convert", model, tmp / "out.gguf", "--set-config", "rope_parameters.rope_theta=5")
    assert keys(tmp / "out.gguf")["llama.rope.freq_base"][1] == 5


def test_commands_that_have_only_tensors_refuse(tmp, model):
    (tmp / "point").mkdir()
    for words in [
        ["pack", tmp / "point", tmp / "m.gguf"],
        ["create", tmp / "m.gguf", tmp / "point"],
        ["mount", model, tmp / "point", "--output", tmp / "m.gguf"],
    ]:
        done = run(*words, code=None)
        assert done.returncode != 0
        assert "safetfs convert" in done.stderr
    assert not (tmp / "m.gguf").exists()
    assert ".gguf" in refused(model, "--quantize", "q8_0")
    assert "q4_k_m" in run("convert", model, tmp / "m.gguf", "--quantize", "q4_k_n", code=2).stderr


def test_chat_templates_as_people_save_them(model):
    (model / "chat_template.jinja").write_bytes("\ufeffé {{ a }}\r\n".encode())
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text(vocabularies.TEMPLATE)
    found = {key: value for key, (_, value) in keys(made(model)).items()}
    expected = transformers.AutoTokenizer.from_pretrained(model).chat_template
    assert found["tokenizer.chat_template"] == expected["default"].removeprefix("\ufeff")
    assert found["tokenizer.chat_template.tool_use"] == expected["tool_use"]
    assert found["tokenizer.chat_templates"] == ["tool_use"]


@needs_llama
def test_every_stop_token_reaches_llama_cpp(model):
    change_config(model, name="generation_config.json", eos_token_id=[0, 300, 301.0])
    command = [program("llama-tokenize"), "-m", made(model), "-p", "a"]
    said = subprocess.run(command, capture_output=True, errors="replace", check=True).stderr
    assert re.findall(r"EOG token += (\d+)", said) == ["0", "300", "301"]
    change_config(model, name="generation_config.json", eos_token_id=[300, 301, 302])
    assert "only two" in refusal(model)
    change_config(model, name="generation_config.json", eos_token_id="300")
    assert "not a whole number" in refusal(model)


@needs_llama
def test_tokenizer_files_that_disagree_are_read_as_in_transformers(model):
    (model / "special_tokens_map.json").write_text('{"eos_token": "<|start|>"}')
    change_config(model, name="tokenizer_config.json", add_bos_token=True)
    added = config_of(model, "tokenizer.json")["added_tokens"]
    added.append(added[0] | {"id": 500, "content": "a▁b", "special": False})
    change_config(model, name="tokenizer.json", post_processor=None, added_tokens=added)
    oracle, file = transformers.AutoTokenizer.from_pretrained(model), made(model)
    assert keys(file)["tokenizer.ggml.eos_token_id"][1] == oracle.eos_token_id == 1
    assert tokens(file, "x a▁b a b") == oracle("x a▁b a b").input_ids


@needs_llama
def test_rope_settings_in_two_places(model):
    change_config(model, original_max_position_embeddings=16)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert_runs_as(made(model, "f32"), oracle)
    assert "both" in refusal(change_config(model, rope_scaling={"type": "linear", "factor": 2.0}))


def test_heads_that_llama_cpp_cannot_size(tmp):
    make("qwen2", tmp / "model", head_dim=32)
    assert "head_dim" in refusal(tmp / "model")


@pytest.mark.parametrize("name", ["mistral", "phi3"])
def test_the_context_ends_with_a_window_that_llama_cpp_lacks(tmp, name):
    make(name, tmp / "model", sliding_window=100)
    found = keys(file := made(tmp / "model"))
    key = f"{found['general.architecture'][1]}.context_length"
    assert found[key][1] == 100
    assert keys(made(file, None, "--set-metadata", f"{key}=200", name="long.gguf"))[key][1] == 200
    run("convert", file, tmp / "back", "--like", tmp / "model")


def test_rope_scaling_replaces_rope_parameters_as_in_transformers(tmp):
    make("qwen2", tmp / "model")
    change_config(tmp / "model", rope_theta=5e4, rope_scaling={"rope_type": "yarn", "factor": 2.0})
    expected = transformers.AutoConfig.from_pretrained(tmp / "model").rope_parameters
    found = keys(made(tmp / "model"))["qwen2.rope.scaling.original_context_length"][1]
    assert found == expected["original_max_position_embeddings"] != 64


def test_a_value_too_large_for_a_scale_is_not_called_infinite(model):
    change_weights(model, lambda it: it[QUERY].fill_(70_000))
    assert "--quantize bf16" in refusal(model, "--quantize", "q8_0")


def test_a_gguf_is_as_private_as_the_tokenizer_in_it(mount, model):
    (model / "model.safetensors").chmod(0o644)
    assert (mount(model) / "gguf/F16.gguf").stat().st_mode & 0o077 == 0o044
    (model / "tokenizer.json").chmod(0o600)
    assert (mount(model) / "gguf/F16.gguf").stat().st_mode & 0o077 == 0
