"""Rearranging every layer of a model with lazy tensors, and `--experts`, beside `cp`."""

import json
import sys
from functools import partial
from pathlib import Path

import safetfs
import torch

from . import harness
from .converting import Writers
from .harness import heading, race, ratios

START = """
import os, sys, time, safetfs
start = time.perf_counter()
model = safetfs.Checkpoint(sys.argv[1])
layers = [name.removesuffix("q_proj.weight") for name in model if name.endswith("q_proj.weight")]
qkv = {layer: [f"{layer}{it}_proj.weight" for it in "qkv"] for layer in layers}
old = [name for names in qkv.values() for name in names]
matrices = [name for name in model if model[name].ndim == 2]
"""
END = "\nmodel.drop(old).assign(new).save(sys.argv[2])"
JOINED = "new = {layer: safetfs.%s([model[it] for it in qkv[layer]], %d) for layer in layers}"
SPLIT = """
old = [name for name in matrices if ".layers." in name]
new = {f"{name}.{n}": it for name in old for n, it in enumerate(model[name].split(2, %d))}
"""
JOBS = {
    "Split each layer's matrices by columns": SPLIT % 1,
    "Fuse q, k and v by rows": JOINED % ("concat", 0),
    "Transpose every matrix": "old, new = matrices, {it: model[it].T for it in matrices}",
    "Multiply every matrix": "old, new = matrices, {it: model[it] * 0.5 for it in matrices}",
}
PEAK = 'import safetfs; print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])'


def save_mixture(folder: Path) -> Path:
    """Only the experts of a Mixtral: 1.6 GB of BF16."""
    folder.mkdir()
    config = {"model_type": "mixtral", "num_local_experts": 64, "num_hidden_layers": 8}
    (folder / "config.json").write_text(json.dumps(config))
    weight = torch.randn(512, 1024).bfloat16()
    with safetfs.Writer(folder / "model.safetensors") as writer:
        for number in range(8 * 64):
            expert = f"model.layers.{number // 64}.block_sparse_moe.experts.{number % 64}"
            for name, each in {"w1": weight, "w2": weight.T, "w3": weight}.items():
                writer.add(f"{expert}.{name}.weight", each)
    return folder / "model.safetensors"


def main(scratch: Path) -> None:
    model = harness.model()
    writers = Writers(scratch, model.stat().st_size)
    own = int(harness.output(sys.executable, "-c", PEAK)) / 1024
    heading("In Python", "Job", "`cp` and `sync`", "`save`", "Memory beyond Python's")
    for label, job in JOBS.items():
        script = partial(writers.script, START + job + END, model)
        times = race({"cp": partial(writers.copy, model), "save": script})
        ratios(label, times, f"{writers.take_peak('the script') - own:.0f} MiB")
    split = save_mixture(scratch / "mixture")
    fused = split.with_name("fused.safetensors")
    harness.run(harness.BINARY, "convert", split, fused, "--experts", "fused")
    heading("8 layers of 64 experts", "Job", "`cp` and `sync`", "`convert`", "Memory")
    for form, source in {"fused": split, "split": fused}.items():
        convert = partial(writers.convert, source, "--experts", form)
        times = race({"cp": partial(writers.copy, source), "convert": convert})
        ratios(f"`--experts {form}`", times, f"{writers.take_peak('safetfs'):.0f} MiB")
