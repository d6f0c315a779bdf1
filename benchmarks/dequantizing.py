"""`convert --dequantize bf16`, beside each scheme's own library with its load and save."""

import shutil
from pathlib import Path

from . import harness
from .computing import COLUMNS, contest, peak_of, peer, repeat

#: Each has a label, its module in quantizers/, and any more arguments for `quantize`.
CASES = {
    "fp8": ("FP8 in blocks", "fp8", ""),
    "int4": ("compressed-tensors, packed int4", "compressed", ""),
    "nvfp4": ("NVFP4", "compressed", "library.preset('NVFP4A16')"),
    "mxfp4": ("MXFP4", "mxfp4", ""),
    "gptq": ("GPTQ, 4 bits", "gptq", ""),
    "awq": ("AWQ", "autoawq", ""),
    "nf4": ("bitsandbytes NF4", "bnb", ""),
    "mlx": ("MLX, 4 bits", "mlx_affine", ""),
}
SCRIPT = """
import sys, torch
from pathlib import Path
sys.path.insert(0, "tests")
from support.quantizers import common, {module} as library
folder, rows, columns = Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
torch.manual_seed(0)
layer = dict(up_proj=(rows, columns), down_proj=(columns, rows))
layer = {{
    f"model.layers.0.mlp.{{name}}.weight": (0.02 * torch.randn(shape)).bfloat16()
    for name, shape in layer.items()
}}
library.quantize(layer, folder / "layer", {arguments})
del layer

def job(out):
    tensors = library.dequantize(folder / "model")
    common.save_tensors(tensors, out / "model.safetensors")
    return tensors
"""
#: Two projections of Llama 3.2 3B: this shape, and its transpose.
SHAPE = (8192, 3072)
LAYERS = 3
#: Some libraries round at every step, and `convert` rounds once.
TOLERANCE = 2**-6


def in_layer(name: str, number: int) -> str:
    return name.replace(".0.", f".{number}.")


def main(scratch: Path, *cases: str) -> None:
    rows, columns = (256, 128) if harness.IS_TRIAL else SHAPE
    python, edit = harness.ROOT / "target/quantizers/bin/python", ["--dequantize", "bf16"]
    size = LAYERS * 2 * rows * columns * 2
    harness.heading(f"Dequantizing to {size / 1e6:.0f} MB of BF16", "Scheme", *COLUMNS)
    for case in cases:
        (label, module, arguments), folder = CASES[case], scratch / case
        folder.mkdir()
        script = SCRIPT.format(module=module, arguments=arguments)
        with peer(python, script, folder, rows, columns) as library:
            model = repeat(folder / "layer", folder / "model", LAYERS, in_layer)
            cells = contest(folder, [model, *edit], library, TOLERANCE)
        large = repeat(folder / "layer", folder / "large", 10 * LAYERS, in_layer)
        harness.row(label, *cells, peak_of(folder, [large, *edit]))
        shutil.rmtree(large)
    print(
        f"\nOne layer of random weights, [{rows}, {columns}] and [{columns}, {rows}], is repeated"
        f" {LAYERS} times, or {10 * LAYERS}. The peer's imports are in its peak but not its time."
    )
