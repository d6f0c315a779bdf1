"""`--lora` with PEFT's adapters, against PEFT's own `merge_and_unload`.

That changes both names of a tied weight, so there the model with its adapter unmerged is the judge.
"""

import copy
import json
import os
import random
import shutil

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from support import DISTIL, ROOT, real_model, run
from support.lora import assert_merged, raw, refusal, tensors_of, train
from torch import nn
from transformers import AutoModelForCausalLM as Causal
from transformers import AutoModelForSequenceClassification as Classifier
from transformers import BertConfig, BertModel, GPT2Config, LlamaConfig
from transformers.pytorch_utils import Conv1D

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

WORDS = torch.tensor([[1, 5, 9, 22]])
QUERY = "model.layers.0.self_attn.q_proj"
QUERY_KEY = f"base_model.model.{QUERY}"
QUANTIZED = ROOT / "tests/fixtures/quantized"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def saved(model, folder, **options):
    train(model)
    model.save_pretrained(folder, **options)
    return folder


def llama(tmp, is_tied=False, **options):
    sizes = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=is_tied)
    return saved(Causal.from_config(config), tmp / "base", **options)


def gpt2(tmp, has_prefix=True):
    sizes = {"vocab_size": 23, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    base = saved(Causal.from_config(config), tmp / "base")
    if not has_prefix:
        rewrite(base / "model.safetensors", lambda name: name.removeprefix("transformer."))
    return base


def rewrite(file, rename=lambda name: name, changes=None):
    """Renames the tensors of a file, then adds `changes`, in which None removes a tensor."""
    tensors = {rename(name): each.clone() for name, each in load_file(file).items()}
    tensors = {name: each for name, each in (tensors | (changes or {})).items() if each is not None}
    save_file(tensors, file, {"format": "pt"})


def adapt(model, folder, targets=("q_proj", "v_proj"), **options):
    targets = targets if isinstance(targets, str) else list(targets)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": targets} | options)
    return saved(get_peft_model(model, config), folder)


def merge(model, adapter, weight=1):
    model = PeftModel.from_pretrained(model, adapter)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.scale_layer(weight)
    return model.merge_and_unload().eval()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_loads_as(folder, expected, base, auto=Causal):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_merged(
        model.state_dict(), expected.state_dict(), auto.from_pretrained(base).state_dict()
    )
    torch.testing.assert_close(model(WORDS).logits, expected(WORDS).logits, rtol=1e-4, atol=1e-4)


def check(base, *targets, load=Causal.from_pretrained, **options):
    """Trains an adapter, merges it both ways and compares. Returns the output and the warnings."""
    adapter, out = base.with_name("adapter"), base.with_name("out")
    adapt(load(base), adapter, *targets, **options)
    expected = merge(load(base), adapter)
    said = run("convert", base, out, "--lora", adapter).stderr
    assert_loads_as(out, expected, base)
    changes = {key: getattr(expected.config, key) for key in ("vocab_size", "tie_word_embeddings")}
    assert config_of(out) == config_of(base) | changes
    return out, said


def check_untied(base, *targets, load=Causal.from_pretrained, **options):
    """As `check`, for an adapter that targets a tied embedding or head."""
    adapter, out = base.with_name("adapter"), base.with_name("out")
    adapt(load(base), adapter, *targets, **options)
    unmerged = PeftModel.from_pretrained(load(base), adapter).eval()
    assert "warning" not in run("convert", base, out, "--lora", adapter).stderr
    found = Causal.from_pretrained(out)(WORDS).logits
    torch.testing.assert_close(found, unmerged(WORDS).logits, rtol=1e-4, atol=1e-4)
    # With a head of its own, PEFT's merge gives each tensor too.
    model = load(base)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    assert_loads_as(out, merge(model, adapter), base)
    changes = {"vocab_size": model.config.vocab_size, "tie_word_embeddings": False}
    assert config_of(out) == config_of(base) | changes


@pytest.fixture
def pair(tmp):
    """A base, and a plain adapter for it."""
    base = llama(tmp)
    return base, adapt(Causal.from_pretrained(base), tmp / "adapter")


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


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_a_new_classification_head(tmp, kind):
    if kind == "llama":
        base, targets = llama(tmp, is_tied=True), ["q_proj"]
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        model = BertModel(BertConfig(vocab_size=23, num_hidden_layers=1, **sizes))
        base, targets = saved(model, tmp / "base"), ["query"]
    adapter = adapt(Classifier.from_pretrained(base), tmp / "adapter", targets, task_type="SEQ_CLS")
    run("convert", base, tmp / "out", "--lora", adapter)
    expected = merge(Classifier.from_pretrained(base), adapter)
    assert_loads_as(tmp / "out", expected, base, Classifier)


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


LAYERS = {
    "linear": lambda: nn.Linear(517, 301),
    "transposed": lambda: Conv1D(301, 517),
    "embedding": lambda: nn.Embedding(1031, 67),
    "conv1d": lambda: nn.Conv1d(5, 7, 3),
    "conv2d": lambda: nn.Conv2d(37, 43, (3, 2)),
    "pointwise": lambda: nn.Conv2d(5, 7, 1),
    "conv3d": lambda: nn.Conv3d(3, 5, 2),
}


def one_layer(tmp, kind, dtype=torch.float32, **options):
    """A model with one large layer of odd sizes, its file and an adapter for it."""
    model = nn.ModuleDict({"layer": LAYERS[kind](), "other": nn.Linear(3, 3)}).to(dtype)
    save_file(model.state_dict(), tmp / "base.safetensors")
    options |= {"r": 9, "fan_in_fan_out": kind == "transposed"}
    adapter = adapt(copy.deepcopy(model), tmp / "adapter", ["layer"], **options)
    return model, tmp / "base.safetensors", adapter


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_layers(tmp, kind, use_dora):
    model, base, adapter = one_layer(tmp, kind, use_dora=use_dora)
    run("convert", base, tmp / "out.safetensors", "--lora", adapter)
    expected = merge(model, adapter).state_dict()
    assert_merged(load_file(tmp / "out.safetensors"), expected, load_file(base))


def assert_rounded_once(found, exact):
    """Each value is within one unit in the last place, and nearly all are the nearest one."""
    # Where the terms cancel, the error of the arithmetic is larger than a unit of the result.
    noise = 1e-14 if found.dtype == torch.float64 else 1e-6
    error = (found.double() - exact).abs()
    assert (error <= exact.abs() * torch.finfo(found.dtype).eps + noise).all()
    if found.itemsize == 2:
        assert (found != exact.to(found.dtype)).float().mean() < 0.01


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(
    ("dtype", "of_adapter"),
    [
        ("bfloat16", "float32"),
        ("bfloat16", "bfloat16"),
        ("float16", "bfloat16"),
        ("float32", "float16"),
        ("float64", "float64"),
    ],
)
def test_the_result_is_rounded_once_to_the_dtype_of_the_base(tmp, dtype, of_adapter, use_dora):
    _, base, adapter = one_layer(tmp, "linear", getattr(torch, dtype), use_dora=use_dora)
    file, key = adapter / "adapter_model.safetensors", "base_model.model.layer.lora_"
    parts = {name: each.to(getattr(torch, of_adapter)) for name, each in load_file(file).items()}
    rewrite(file, changes=parts)
    run("convert", base, tmp / "out.safetensors", "--lora", adapter, "--weight", "0.7")

    update = parts[key + "B.weight"].double() @ parts[key + "A.weight"].double()
    exact = load_file(base)["layer.weight"].double() + 0.7 * 5 / 9 * update
    if use_dora:
        exact *= (parts[key + "magnitude_vector"].double() / exact.norm(dim=1))[:, None]
    found = load_file(tmp / "out.safetensors")["layer.weight"]
    assert found.dtype == getattr(torch, dtype)
    assert_rounded_once(found, exact)


def test_saved_modules_take_the_dtype_of_the_base(tmp):
    base = llama(tmp)
    adapter = adapt(Causal.from_pretrained(base), tmp / "adapter", modules_to_save=["lm_head"])
    run("convert", base, tmp / "out", "--cast", "bf16", "--lora", adapter)
    found, head = tensors_of(tmp / "out"), tensors_of(adapter)["base_model.model.lm_head.weight"]
    assert {each.dtype for each in found.values()} == {torch.bfloat16}
    assert torch.equal(found["lm_head.weight"], head.bfloat16())


@pytest.mark.parametrize(
    ("kind", "dtype", "use_dora"),
    [
        ("linear", "float32", False),
        ("linear", "bfloat16", True),
        ("linear", "float64", False),
        ("transposed", "float32", True),
        ("embedding", "float32", False),
        ("conv2d", "float32", True),
    ],
)
def test_any_part_has_the_bytes_of_the_whole(tmp, mount, kind, dtype, use_dora):
    _, base, adapter = one_layer(tmp, kind, getattr(torch, dtype), use_dora=use_dora)
    run("convert", base, tmp / "out.safetensors", "--lora", adapter)
    whole = load_file(tmp / "out.safetensors")["layer.weight"]
    slices = {"all": whole, "-1": whole[-1], "7,11": whole[7, 11], ":,5": whole[:, 5]}
    slices |= {"3:40,9:30": whole[3:40, 9:30], "::-3,1::2": whole.flip(0)[::3, 1::2]}
    for index, expected in slices.items():
        found = run("cat", base, f"slices/layer.weight/{index}", "--lora", adapter, text=False)
        assert found.stdout == raw(expected), index

    # With direct I/O, the kernel passes each range on as it is.
    point, expected = mount(base, "--lora", adapter, "--direct-io"), raw(whole)
    chance = random.Random(0)
    with open(point / "tensors/layer.weight", "rb", buffering=0) as file:
        for size in [1, 2, 3, 5, 63, 2069, 4097, 70_001] * 4:
            start = chance.randrange(len(expected))
            assert os.pread(file.fileno(), size, start) == expected[start : start + size]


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
    assert '"zzz"' in refusal(tmp, base, "--lora", adapter, "--only", "zzz")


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


def test_an_adapter_without_its_config_needs_a_weight(tmp, pair):
    base, adapter = pair
    lone = shutil.copy(adapter / "adapter_model.safetensors", tmp / "lone.safetensors")
    said = refusal(tmp, base, "--lora", lone)
    assert "adapter_config.json" in said
    assert "--weight" in said
    run("convert", base, tmp / "out", "--lora", lone, "--weight", 5 / 3)
    assert_loads_as(tmp / "out", merge(Causal.from_pretrained(base), adapter), base)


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


@pytest.mark.parametrize("scheme", ["fp8-block-ragged", "gptq-4bit", "bnb-nf4", "mlx-4bit"])
def test_a_quantized_base_must_be_dequantized_first(tmp, scheme):
    base, adapter, name = QUANTIZED / scheme, tmp / "adapter", f"{QUERY}.weight"
    rows, columns = load_file(QUANTIZED / f"{scheme}.expected.safetensors")[name].shape
    down, up = torch.randn(2, columns) / 8, torch.randn(rows, 2) / 8
    LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]).save_pretrained(adapter)
    parts = {f"{QUERY_KEY}.lora_A.weight": down, f"{QUERY_KEY}.lora_B.weight": up}
    save_file(parts, adapter / "adapter_model.safetensors")
    assert "--dequantize" in refusal(tmp, base, "--lora", adapter)

    run("convert", base, tmp / "plain", "--dequantize", "bf16")
    run("convert", base, tmp / "out", "--dequantize", "bf16", "--lora", adapter)
    plain, found = tensors_of(tmp / "plain"), tensors_of(tmp / "out")
    assert_rounded_once(found.pop(name), plain.pop(name).double() + 3 * up.double() @ down.double())
    torch.testing.assert_close(found, plain, rtol=0, atol=0)
    assert config_of(tmp / "out") == config_of(tmp / "plain")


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
    assert named in refusal(tmp, base, "--lora", adapter)


def test_lora_bias_needs_a_bias_in_the_base(tmp):
    base = llama(tmp)
    adapter = adapt(Causal.from_pretrained(base), tmp / "adapter", ["up_proj"], lora_bias=True)
    assert "up_proj" in refusal(tmp, base, "--lora", adapter)


def test_a_convolution_in_groups_is_refused_as_peft_refuses_it(tmp):
    model = nn.ModuleDict({"grouped": nn.Conv2d(4, 4, 3, groups=2)})
    save_file(model.state_dict(), tmp / "base.safetensors")
    adapter = adapt(model, tmp / "adapter", ["grouped"], r=2)
    assert "grouped" in refusal(tmp, tmp / "base.safetensors", "--lora", adapter)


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
        ("target_parameters", ["mlp.up_proj.weight"], "target_parameters"),
        ("trainable_token_indices", [0], "trainable_token_indices"),
        ("use_bdlora", {"nblocks": 2}, "bdlora"),
        ("arrow_config", {"top_k": 2}, "arrow"),
        ("kasa_config", {"beta": 0.1}, "kasa"),
    ]
    for key, value, named in variants:
        assert key in config
        file.write_text(json.dumps(config | {key: value}))
        assert named in refusal(tmp, base, "--lora", adapter).lower()


@pytest.mark.parametrize("kind", [IA3Config, LoHaConfig])
def test_other_methods_are_refused_by_name(tmp, kind):
    base, config = llama(tmp), kind(target_modules=["q_proj", "down_proj"])
    adapter = saved(get_peft_model(Causal.from_pretrained(base), config), tmp / "adapter")
    assert config.peft_type.value in refusal(tmp, base, "--lora", adapter)


def test_what_is_not_an_adapter(tmp, pair):
    base, adapter = pair
    assert "nowhere" in refusal(tmp, base, "--lora", tmp / "nowhere")
    assert "/base" in refusal(tmp, base, "--lora", base)
    (adapter / "adapter_config.json").write_text('{"r": 3,')
    assert "adapter_config.json" in refusal(tmp, base, "--lora", adapter)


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
