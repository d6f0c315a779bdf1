"""The values of a merged weight: each kind of layer, rounding, and parts of the whole."""

import copy
import os
import random

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from support import QUANTIZED, contents, run
from support.folders import config_of, refused
from support.lora import assert_merged, raw, tensors_of
from support.peft_models import (
    QUERY,
    QUERY_KEY,
    adapt,
    llama,
    merge,
    rewrite,
)
from torch import nn
from transformers import AutoModelForCausalLM as Causal
from transformers.pytorch_utils import Conv1D

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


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


@pytest.mark.parametrize("scheme", ["fp8-block-ragged", "gptq-4bit", "bnb-nf4", "mlx-4bit"])
def test_a_quantized_base_must_be_dequantized_first(tmp, scheme):
    base, adapter, name = QUANTIZED / scheme, tmp / "adapter", f"{QUERY}.weight"
    rows, columns = load_file(QUANTIZED / f"{scheme}.expected.safetensors")[name].shape
    down, up = torch.randn(2, columns) / 8, torch.randn(rows, 2) / 8
    LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]).save_pretrained(adapter)
    parts = {f"{QUERY_KEY}.lora_A.weight": down, f"{QUERY_KEY}.lora_B.weight": up}
    save_file(parts, adapter / "adapter_model.safetensors")
    assert "--dequantize" in refused(base, "--lora", adapter)

    run("convert", base, tmp / "plain", "--dequantize", "bf16")
    run("convert", base, tmp / "out", "--dequantize", "bf16", "--lora", adapter)
    plain, found = tensors_of(tmp / "plain"), tensors_of(tmp / "out")
    assert_rounded_once(found.pop(name), plain.pop(name).double() + 3 * up.double() @ down.double())
    torch.testing.assert_close(found, plain, rtol=0, atol=0)
    assert config_of(tmp / "out") == config_of(tmp / "plain")


def test_dora_of_no_strength_changes_nothing(tmp):
    _, base, adapter = one_layer(tmp, "linear", use_dora=True)
    run("convert", base, tmp / "same.safetensors", "--lora", adapter, "--weight", "0")
    assert contents(tmp / "same.safetensors") == contents(base)
