"""Adapters of one naming on a base of the other, where diffusers' converters are the judges."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import run
from support.lora import assert_merged

pytestmark = pytest.mark.slow

# diffusers' converter takes this width for granted, but not the number of inputs.
WIDTH, INPUTS = 3072, 2


def layers(sizes, has_biases):
    tensors = {f"{name}.weight": torch.randn(rows, INPUTS) for name, rows in sizes.items()}
    return tensors | {f"{name}.bias": torch.randn(sizes[name]) for name in sizes if has_biases}


def flux(version):
    """One block of each kind, under the names of its makers, and diffusers' converter for it."""
    from diffusers.loaders import single_file_utils as converters

    plain = ["img_in", "txt_in", "final_layer.linear", "final_layer.adaLN_modulation.1"]
    plain += [f"{it}_in.{side}_layer" for it in ("time", "guidance") for side in ("in", "out")]
    plain += ["single_blocks.0.linear2"]
    sizes, norms = {"single_blocks.0.linear1": 7 * WIDTH}, ["single_blocks.0.norm"]
    for stream in "img", "txt":
        block = f"double_blocks.0.{stream}"
        sizes[f"{block}_attn.qkv"] = 12
        plain += [f"{block}_attn.proj", f"{block}_mlp.0", f"{block}_mlp.2"]
        plain += [f"{block}_mod.lin" if version == 1 else f"double_stream_modulation_{stream}.lin"]
        norms += [f"{block}_attn.norm"]
    if version == 1:
        plain += ["vector_in.in_layer", "vector_in.out_layer", "single_blocks.0.modulation.lin"]
        convert = converters.convert_flux_transformer_checkpoint_to_diffusers
    else:
        plain += ["single_stream_modulation.lin"]
        convert = converters.convert_flux2_transformer_checkpoint_to_diffusers
    tensors = layers(sizes | dict.fromkeys(plain, 6), has_biases=version == 1)
    tensors |= {f"{it}.{of}_norm.scale": torch.randn(4) for it in norms for of in ("query", "key")}
    return tensors, lambda it: {name: each.clone() for name, each in convert(dict(it)).items()}


def adapter_for(tensors, key, sides=("A", "B")):
    """Factors for every matrix, and the tensors with those merged."""
    adapter, merged = {}, dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim == 2:
            down, up = torch.randn(2, weight.shape[1]), torch.randn(len(weight), 2)
            module = key(name.removesuffix(".weight"))
            adapter[f"{module}.lora_{sides[0]}.weight"] = down
            adapter[f"{module}.lora_{sides[1]}.weight"] = up
            merged[name] = weight + up @ down
    return adapter, merged


def merge(tmp, base, adapter, *options):
    save_file(base, tmp / "base.safetensors")
    save_file(adapter, tmp / "adapter.safetensors")
    words = ["base.safetensors", "out.safetensors", "--lora", "adapter.safetensors", *options]
    assert "warning" not in run("convert", *words, cwd=tmp).stderr
    return load_file(tmp / "out.safetensors")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_diffusers_adapter_on_a_single_file_of_flux(tmp, version, prefix):
    original, convert = flux(version)
    adapter, expected = adapter_for(convert(original), lambda it: f"transformer.{it}")
    found = merge(tmp, {prefix + name: it for name, it in original.items()}, adapter)
    found = {name.removeprefix(prefix): it for name, it in found.items()}
    assert_merged(convert(found), expected, convert(original))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("style", ["kohya", "ComfyUI"])
def test_an_adapter_of_joined_layers_on_diffusers_flux(tmp, version, style):
    original, convert = flux(version)
    if style == "kohya":
        how = (lambda it: "lora_unet_" + it.replace(".", "_")), ("down", "up")
    else:
        how = (lambda it: f"diffusion_model.{it}"), ("A", "B")
    adapter, merged = adapter_for(original, *how)
    assert_merged(merge(tmp, convert(original), adapter), convert(merged), convert(original))


def test_kohya_on_the_second_text_encoder_in_sdxls_single_file(tmp):
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint
    from transformers import CLIPTextConfig, CLIPTextModelWithProjection

    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "vocab_size": 9}
    model = CLIPTextModelWithProjection(CLIPTextConfig(**sizes, num_attention_heads=1))
    prefix = "conditioner.embedders.1.model."
    block = f"{prefix}transformer.resblocks.0"
    original = {f"{block}.attn.in_proj_weight": torch.randn(24, 8)}
    for name in "attn.out_proj", "mlp.c_fc", "mlp.c_proj":
        original[f"{block}.{name}.weight"] = torch.randn(8, 8)

    def convert(tensors):
        found = convert_open_clip_checkpoint(model, tensors, prefix)
        return {name: it.clone() for name, it in found.items()}

    def key(module):
        return "lora_te2_" + re.sub(r"^(text_model\.)?", "text_model.", module).replace(".", "_")

    adapter, expected = adapter_for(convert(original), key, ("down", "up"))
    assert_merged(convert(merge(tmp, original, adapter)), expected, convert(original))


def test_differences_of_comfyui(tmp):
    base = layers({"img_in": 4, "norm": 4}, has_biases=True)
    adapter, expected = adapter_for(
        {"img_in.weight": base["img_in.weight"]}, "diffusion_model.{}".format
    )
    for name, role in {"norm.weight": "norm.diff", "img_in.bias": "img_in.diff_b"}.items():
        adapter[f"diffusion_model.{role}"] = torch.randn_like(base[name])
        expected[name] = base[name] + adapter[f"diffusion_model.{role}"]
    halfway = base | {name: (base[name] + it) / 2 for name, it in expected.items()}
    assert_merged(merge(tmp, base, adapter, "--weight", "0.5"), halfway, base)
