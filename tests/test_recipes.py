"""The recipes in the docs, run as printed."""

import itertools
import json
import os
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    DISTIL,
    EXAMPLE,
    GPT2,
    ROOT,
    build,
    contents,
    metadata_of,
    python,
    real_model,
    shell,
    write,
)
from support.llama_cpp.models import make
from support.models import assert_loads_as, logits, saved, tiny, wide
from support.ranks import TINY as TINY_LLAMA
from support.ranks import llama, zero


def recipes(page, language="sh"):
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(rf"^### ([^\n]*)\n[^#]*?```{language}\n(.*?)```", text, re.S | re.M))


TINY = contents(EXAMPLE)
ONES = ("F32", [2, 8], np.ones(16, np.float32).tobytes())
RESULTS = {
    "Change some bytes": TINY
    | {"embed.weight": ("F32", [16, 8], bytes(32) + TINY["embed.weight"][2][32:])},
    "Edit metadata in place": TINY,
    "Add a tensor": TINY | {"head.weight": ONES},
    "Add the tensors of another file": TINY | {"extra": ONES},
    "Edit the config with the weights": {n: t for n, t in TINY.items() if "layers.0" not in n},
    "Build from raw files": {"zeros": ("BF16", [2, 3], bytes(12))},
}


@pytest.mark.slow
@pytest.mark.parametrize("title", RESULTS)
def test_recipe(tmp, title):
    assert list(recipes("staging.md")) == list(RESULTS)
    shutil.copy(EXAMPLE, tmp / "model.safetensors")
    write(tmp / "classifier.safetensors", build({"extra": ONES}))
    shell(recipes("staging.md")[title], cwd=tmp)
    out = next(tmp.glob("out*"), tmp / "model.safetensors")
    assert contents(out) == RESULTS[title]
    if "config" in title:
        assert json.loads((out / "config.json").read_text()) == {"num_layers": 0}
    if "metadata" in title:
        assert metadata_of(out) == {"format": "pt", "license": "mit"}


# What each makes of a name and a tensor; None to leave it out.
IN_TORCH = {
    "Rename by pattern": lambda name, tensor: (
        name.replace("h.", "layers.").replace(".ln_", ".norm"),
        tensor,
    ),
    "Add or remove a prefix": lambda name, tensor: (name, tensor),
    "Keep some tensors": lambda name, tensor: (
        (name, tensor)
        if name.startswith(("h.0.", "h.1.", "h.2.", "wpe")) and not name.endswith(".attn.bias")
        else None
    ),
    "Edit in place": lambda name, t: None if name.endswith(".attn.bias") else (name, t),
    "I have an F32 model to publish in BF16": lambda name, tensor: (
        name,
        tensor if "ln_" in name else tensor.bfloat16(),
    ),
    "I have one file and want shards, or the reverse": lambda name, tensor: (name, tensor),
    "I have no room for a converted copy": lambda name, tensor: (name, tensor.half()),
}


def follow(recipe, tmp):
    """Runs a recipe, and returns what it wrote or a copy of the model that it mounted."""
    shell(recipe, cwd=tmp)
    if (tmp / "mnt").exists():
        shell("cp -r mnt/model out; safetfs unmount mnt", cwd=tmp)
    return next(tmp.glob("out*"))


@pytest.mark.slow
@pytest.mark.parametrize("title", IN_TORCH)
def test_recipe_on_a_real_model(tmp, title):
    assert set(recipes("edits.md")) <= set(IN_TORCH)
    (tmp / "model").symlink_to(real_model(GPT2))
    out = follow((recipes("edits.md") | recipes("recipes.md"))[title], tmp)
    found = load_file(out / "model.safetensors" if out.is_dir() else out)
    edited = itertools.starmap(IN_TORCH[title], load_file(tmp / "model/model.safetensors").items())
    expected = dict(filter(None, edited))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, torch.equal(found[name], tensor)) == (tensor.dtype, True), name
    assert not out.is_dir() or (out / "tokenizer.json").exists()


# Each of these saves `model` as a recipe's reader has it, and returns the tensors to expect.
def save_as(model, folder, tensors, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def plain(model, tmp):
    return save_as(model, tmp / "model", model.state_dict())


def pytorch_folder(model, tmp):
    model.config.save_pretrained(tmp / "model")
    torch.save(model.state_dict(), tmp / "model/pytorch_model.bin")
    return model.state_dict()


def lightning(model, tmp):
    state = {"state_dict": model.state_dict(prefix="model."), "optimizer_states": [torch.ones(2)]}
    torch.save(state | {"epoch": 3}, tmp / "last.ckpt")
    return save_as(model, tmp / "base", model.state_dict())


def distributed(model, tmp):
    from torch.distributed.checkpoint import save

    with pytest.warns(UserWarning, match="single process"):
        save({"model": model.state_dict(), "step": torch.ones(1)}, checkpoint_id=tmp / "step-5000")
    return save_as(model, tmp / "base", model.state_dict())


def quantized(model, tmp):
    name, tensors = "h.0.mlp.c_fc.weight", model.state_dict()
    codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
    stored = tensors | {name: codes, f"{name}_scale_inv": torch.tensor(1 / 64)}
    save_as(model, tmp / "model", stored, quantization_config={"quant_method": "fp8"})
    return tensors | {name: codes.float() / 64}


def adapted(model, tmp):
    from peft import LoraConfig, get_peft_model

    save_as(model, tmp / "base", model.state_dict())
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    tuned = get_peft_model(model, config)
    tuned.save_pretrained(tmp / "adapter")
    return tuned.merge_and_unload().state_dict()


def shifted(model, amount):
    return {name: tensor + amount for name, tensor in model.state_dict().items()}


def fine_tunes(model, tmp):
    for number in [1, 2, 3]:
        save_as(model, tmp / f"tuned-{number}", shifted(model, number))
    return shifted(model, 2)


def broken_layer(model, tmp):
    base = save_as(model, tmp / "base", model.state_dict())
    layer = {name: tensor for name, tensor in base.items() if name.startswith("h.7.")}
    broken = {name: tensor * torch.nan for name, tensor in layer.items()}
    # With a head, transformers saves GPT-2 under a prefix that the published files lack.
    tuned = {f"transformer.{name}": it for name, it in (shifted(model, 1) | broken).items()}
    save_as(model, tmp / "tuned", tuned)
    return shifted(model, 1) | layer


def with_losses(model, tmp):
    base = save_as(model, tmp / "base", model.state_dict())
    kept = {name: tensor for name, tensor in shifted(model, 1).items() if "ln_f" not in name}
    return base | save_as(model, tmp / "tuned", kept)


def in_bf16(model, tmp):
    plain(model.bfloat16(), tmp)
    return model.float().state_dict()


def prefixed(model, tmp):
    save_as(model, tmp / "model", model.state_dict(prefix="module._orig_mod."))
    return model.state_dict()


def to_prune(model, tmp):
    model.save_pretrained(tmp / "model")
    del model.h[4:6]
    return model.state_dict()


def on_the_hub(model, tmp):
    return save_as(model, tmp / "hub/org/model/main", model.state_dict())


def to_cast(dtype, but=()):
    return lambda model, tmp: {
        name: tensor if any(part in name for part in but) else tensor.to(dtype).float()
        for name, tensor in plain(model, tmp).items()
    }


STARTS = {
    "I have a folder with pytorch_model.bin": pytorch_folder,
    "I have a Lightning .ckpt": lightning,
    "I have a distributed checkpoint": distributed,
    "I have a quantized model": quantized,
    "I have a LoRA adapter": adapted,
    "I have several fine-tunes to average": fine_tunes,
    "I have a fine-tune with a broken layer": broken_layer,
    "I have a fine-tune that has lost some tensors": with_losses,
    "I have a BF16 model and want its norms in F32": in_bf16,
    "I have keys with a wrong prefix": prefixed,
    "I have an F32 model to publish in BF16": to_cast(torch.bfloat16, but=["ln_"]),
    "I have one file and want shards, or the reverse": plain,
    "I have a model with layers to prune": to_prune,
    "I have no room for a converted copy": to_cast(torch.float16),
    "I have a Hub model too big for my disk": on_the_hub,
}
GGUF = ["I have a model to run in llama.cpp", "I have a GGUF file"]
TIES, FP8 = "I have fine-tunes for different tasks", "I have a model to serve in FP8"
MIXTURE = "I have a mixture with fused experts"
OF_RANKS = ["I have FSDP's ranks, as from verl", "I have a DeepSpeed ZeRO checkpoint"]


@pytest.mark.slow
@pytest.mark.parametrize("title", STARTS)
def test_recipe_gives_a_model_that_loads(tmp, hub, title):
    from transformers import AutoModel, GPT2Config, GPT2Model

    assert set(recipes("recipes.md")) == {*STARTS, *OF_RANKS, MIXTURE, *GGUF, TIES, FP8}
    torch.manual_seed(0)
    config = GPT2Config(n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    expected = STARTS[title](GPT2Model(config), tmp)
    out = follow(recipes("recipes.md")[title], tmp)
    loaded, report = AutoModel.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), expected)


@pytest.mark.slow
def test_recipe_for_ties(tmp):
    """Each fine-tune changes its own few rows, so the merge has both changes whole."""
    both = tiny()
    saved(both, tmp / "base")
    for name, rows in ("math", slice(0, 4)), ("code", slice(4, 8)):
        for model in both, (own := tiny()):
            model.lm_head.weight.data[rows] *= 2
        saved(own, tmp / name)
    assert_loads_as(follow(recipes("recipes.md")[TIES], tmp), both)


@pytest.mark.slow
def test_recipe_for_fp8(tmp):
    saved(model := wide(), tmp / "model")
    loaded = type(model).from_pretrained(follow(recipes("recipes.md")[FP8], tmp))
    assert 0 < (logits(loaded) - logits(model)).std() < 0.1 * logits(model).std()


@pytest.mark.slow
def test_recipes_for_gguf(tmp):
    kind = type(make("qwen3", tmp / "model"))
    shell(recipes("recipes.md")[GGUF[0]], cwd=tmp)
    (tmp / "model").rename(tmp / "base")
    out = follow(recipes("recipes.md")[GGUF[1]], tmp)
    oracle = kind.from_pretrained(
        tmp,
        gguf_file="model.gguf",
        config=kind.config_class.from_pretrained(out),
        dtype=torch.bfloat16,
    )
    assert_loads_as(out, oracle)


@pytest.mark.slow
@pytest.mark.parametrize("title", OF_RANKS)
def test_recipe_for_ranks(tmp, title):
    model = llama(TINY_LLAMA)
    if "FSDP" in title:
        script = """
        from support.ranks.fsdp import TINY, Path, llama, run_on, save_model, sharded
        run_on(2, lambda: save_model(sharded(llama(TINY), None), Path("global_step_500/actor")))
        """
        python(script, cwd=tmp, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})
    else:
        model.save_pretrained(tmp / "base")
        shutil.unpack_archive(zero.FIXTURE, tmp / "zero", filter="data")
        (tmp / "zero/stage3-ranks2").rename(tmp / "checkpoint-500")
        model.load_state_dict(load_file(tmp / "zero/stage3-ranks2.trained.safetensors"))
    out = follow(recipes("recipes.md")[title], tmp)
    loaded, report = type(model).from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"]
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.slow
def test_recipe_for_a_mixture(tmp):
    model = tiny(
        "Qwen3MoeForCausalLM", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    )
    saved(model, tmp / "model", save_original_format=False)
    out = follow(recipes("recipes.md")[MIXTURE], tmp)
    assert contents(out) == contents(saved(model, tmp / "split"))
    assert_loads_as(out, model)


@pytest.fixture
def port(tmp, monkeypatch):
    """Runs the Python recipe whose title has some word."""
    monkeypatch.chdir(tmp)

    def port(word):
        [code] = [it for title, it in recipes("recipes.md", "py").items() if word in title]
        exec(f"import safetfs\n{code}", {})

    return port


@pytest.mark.slow
def test_port_of_gpt2_to_linear(tmp, port):
    from transformers import Conv1D, GPT2LMHeadModel

    (tmp / "model").symlink_to(real_model(DISTIL))
    port("GPT-2")
    model = GPT2LMHeadModel.from_pretrained(tmp / "model")
    expected = logits(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            model.set_submodule(name, torch.nn.Linear(*layer.weight.shape))
    report = model.load_state_dict(load_file(tmp / "out.safetensors"), strict=False)
    assert report.missing_keys == ["lm_head.weight"]
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_port_of_phi3_to_llama(tmp, port):
    from transformers import LlamaForCausalLM

    model = tiny("Phi3ForCausalLM", num_attention_heads=4, bos_token_id=1, eos_token_id=2)
    saved(model, tmp / "model")
    port("Phi-3")
    assert_loads_as(tmp / "out", model, LlamaForCausalLM)


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_port_to_a_larger_vocabulary(tmp, port, is_tied):
    model = tiny(tie_word_embeddings=is_tied)
    saved(model, tmp / "model")
    port("vocabulary")
    loaded, report = type(model).from_pretrained(tmp / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(loaded), torch.nn.functional.pad(logits(model), (0, 64)))
