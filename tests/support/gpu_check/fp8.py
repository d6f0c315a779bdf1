"""Checks that a layer which `quantize` has written computes, in the GPU's own FP8 kernels."""

import json
from pathlib import Path

import safetensors.torch
import safetfs
import torch

LAYER = "model.layers.0.mlp.down_proj"
#: Rounding both sides to three bits of mantissa costs about 4% of the product's norm.
TOLERANCE = 0.06


def run_fp8(folder: Path, device: str) -> None:
    weight, inputs = torch.randn(1024, 512).bfloat16(), torch.randn(64, 512)
    source, out = folder / "plain", folder / "fp8"
    source.mkdir()
    safetensors.torch.save_file({f"{LAYER}.weight": weight}, source / "model.safetensors")
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 1}
    (source / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))
    safetfs.Checkpoint(source).quantize("fp8-dynamic").save(out)
    loaded = safetfs.Checkpoint(out).load("pt", device)
    codes, scales = loaded[f"{LAYER}.weight"], loaded[f"{LAYER}.weight_scale"].float()

    # As vLLM does it: each token gets a scale of its own.
    own_scales = inputs.abs().amax(1, keepdim=True) / 448
    own_codes = (inputs / own_scales).to(torch.float8_e4m3fn).to(device)
    own_scales = own_scales.to(device)
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 9):
        how = "in FP8 kernels"
        product = torch._scaled_mm(
            own_codes, codes.T, own_scales, scales.T.contiguous(), out_dtype=torch.bfloat16
        )
    else:
        how = "in F32, since the device has no FP8 kernels"
        product = (own_codes.float() * own_scales) @ (codes.float() * scales).T
    expected = inputs @ weight.float().T
    error = float((product.cpu().float() - expected).norm() / expected.norm())
    if not error < TOLERANCE:
        raise SystemExit(f"WRONG: an FP8 layer is off by {error:.1%}, {how}")
    print(f"An FP8 output: off by {error:.1%}, {how}")
