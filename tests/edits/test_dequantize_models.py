"""Quantized models whose names, shapes or scales are not where the plain model has them."""

import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import ROOT, run
from support.folders import change_config, converted, refused
from support.gguf_files import save_gguf
from support.models import assert_loads_as, saved, tiny

MLX = ROOT / "tests/fixtures/mlx"
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt2", "qwen3_next"])
def test_a_model_of_mlx_gives_the_logits_that_it_gave_there(tmp, model_type, has_adapter):
    """scripts/sweep-mlx makes the fixtures."""
    case = f"{model_type}-adapter" if has_adapter else model_type
    adapter = ["--lora", MLX / case] if has_adapter else []
    run("convert", MLX / model_type, tmp / "out", "--dequantize", "f32", *adapter)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp / "out", output_loading_info=True
    )
    assert not any(report.values())
    found = model(torch.tensor([[1, 5, 9, 22]]), use_cache=False).logits
    expected = load_file(MLX / "logits.safetensors")[case]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_model_of_mlx_that_would_not_load_is_only_written_as_a_file(tmp):
    source = change_config(
        shutil.copytree(MLX / "gpt2", tmp / "in"), model_type="gptj", architectures=["GPTJModel"]
    )
    assert "MLX's own model" in refused(source, "--dequantize", "f32")
    run("convert", source, tmp / "out.safetensors", "--dequantize", "f32")


def test_llama_4_gets_its_stacks_back(tmp):
    from transformers.quantizers.base import SequentialLlama4TextExperts

    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "intermediate_size_mlp": 8}
    model = tiny("Llama4ForCausalLM", **sizes, head_dim=8, intermediate_size=16)
    source = saved(model, tmp / "in")
    model.model.layers[0].feed_forward.experts = SequentialLlama4TextExperts(model.config)
    stored = model.state_dict()
    for name in [name for name in stored if ".experts." in name]:
        codes = (64 * stored[name]).to(FP8)
        stored[name].copy_(codes.float() / 64)
        stored |= {name: codes, f"{name}_scale": torch.tensor(1 / 64)}
    save_file(stored, source / "model.safetensors")
    change_config(source, quantization_config={"quant_method": "fp8"})
    assert_loads_as(converted(source, "--dequantize", "f32"), model)


def dequantized(source):
    run("convert", source, source.with_name("out.safetensors"), "--dequantize", "f32")
    return load_file(source.with_name("out.safetensors"))


@pytest.mark.parametrize("experts", [(), (3,)])
def test_nvfp4_in_gguf_has_its_tensors_scale(tmp, experts):
    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = np.random.default_rng(0).integers(0, 120, (*experts, 4, 36), dtype=np.uint8)
    scale = np.float32([1e-3, 2e-3, 3e-3][: max((1, *experts))])
    tensors = {"up.weight": (blocks, kind), "up.scale": scale, "up.input_scale": scale}
    source = save_gguf(tmp / "model.gguf", tensors)
    expected = gguf.dequantize(blocks, kind) * scale.reshape(*experts, 1, 1)
    torch.testing.assert_close(dequantized(source), {"up.weight": torch.from_numpy(expected)})
    view = run("cat", source, "as/f32/tensors/up.weight", text=False).stdout
    np.testing.assert_allclose(np.frombuffer(view, "f4"), expected.ravel(), rtol=1e-6)


def test_a_flat_convolution_in_comfyuis_gguf(tmp):
    kind, shape = gguf.GGMLQuantizationType.Q8_0, [16, 4, 2, 2]
    blocks = gguf.quantize(torch.randn(1, 256).numpy(), kind)
    source = save_gguf(
        tmp / "model.gguf",
        {"conv.weight": (blocks, kind)},
        lambda writer: writer.add_array("comfy.gguf.orig_shape.conv.weight", shape),
    )
    expected = torch.from_numpy(gguf.dequantize(blocks, kind)).reshape(shape)
    torch.testing.assert_close(dequantized(source), {"conv.weight": expected})


def test_scales_in_a_second_file(tmp):
    codes = torch.randn(4, 4).to(FP8)
    torch.save({"blocks.0.fc.weight": codes}, tmp / "states_fp8.pt")
    torch.save({"blocks.0.fc": torch.tensor(0.25)}, tmp / "states_fp8_map.pt")
    expected = {"blocks.0.fc.weight": codes.float() / 4}
    torch.testing.assert_close(dequantized(tmp / "states_fp8.pt"), expected)


def test_weights_that_are_only_called_scales(tmp):
    names = ["blocks.0.norm.scale", "blocks.0.scale_shift_table", "blocks.0.qkv.weight"]
    stored = {name: torch.randn(4, 4).to(FP8) for name in names}
    save_file(stored, tmp / "flux.safetensors")
    expected = {name: it.float() for name, it in stored.items()}
    torch.testing.assert_close(dequantized(tmp / "flux.safetensors"), expected)


def test_scales_by_row_are_not_taken_for_blocks(tmp):
    codes, scales = torch.randn(2, 256).to(FP8), torch.tensor([2.0, 3.0])
    save_file({"up.weight": codes, "up.weight_scale": scales}, tmp / "rows.safetensors")
    expected = {"up.weight": codes.float() * scales[:, None]}
    torch.testing.assert_close(dequantized(tmp / "rows.safetensors"), expected)
