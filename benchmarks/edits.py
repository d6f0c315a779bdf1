"""`safetfs convert`, beside the script that people would otherwise write."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import harness
from .converting import Writers
from .harness import BINARY, heading, race, ratios, run

SCRIPT = """
import os, re, sys, time, torch
from safetensors.torch import load_file, save_file
start = time.perf_counter()
tensors = load_file(sys.argv[1])
if sys.argv[3] == "rename":
    tensors = {re.sub(r"^model\\.", "", name): tensor for name, tensor in tensors.items()}
else:
    tensors = {n: t.bfloat16() if t.is_floating_point() else t for n, t in tensors.items()}
save_file(tensors, sys.argv[2])
"""
EDITS = {"rename": ["--rename", r"^model\.", ""], "cast": ["--cast", "bf16"]}


def conversions(scratch: Path) -> None:
    source, half = Path(shutil.copy(harness.model(), scratch)), scratch / "half.safetensors"
    run(BINARY, "convert", source, half, *EDITS["cast"])
    writers = Writers(scratch, source.stat().st_size)
    columns = ["`cp` and `sync` of the output", "the script", "`convert`"]
    heading("Editing 1.6 GB", "Edit", *columns, "`convert` over the script")
    for edit, like in [("rename", source), ("cast", half)]:
        jobs = [partial(writers.copy, like), partial(writers.script, SCRIPT, source, edit)]
        jobs += [partial(writers.convert, source, *EDITS[edit])]
        times = race(dict(zip(columns, jobs, strict=True)))
        ratios(edit, times, f"{times['`convert`'] / times['the script']:.2f}x")
    writers.print_peaks()


def dry_run(scratch: Path) -> None:
    """On a sparse model of DeepSeek-V3's shape."""
    folder = scratch / "large"
    homes: dict[str, str] = {}
    folder.mkdir()
    tensors = [
        (f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.{leaf}", shape)
        for layer in range(60)
        for expert in range(256)
        for part in ("gate", "up", "down")
        for leaf, shape in [("weight", [2048, 7168]), ("weight_scale_inv", [16, 224])]
    ]
    size = -(-len(tensors) // 163)
    for number in range(163):
        name = f"model-{number + 1:05}-of-00163.safetensors"
        own = dict(tensors[number * size :][:size])
        harness.sparse_checkpoint(folder / name, own)
        homes |= dict.fromkeys(own, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    convert = [BINARY, "convert", folder, scratch / "out", "--dry-run"]
    jobs: dict[str, Callable[[], float]] = {
        "`info`": partial(run, BINARY, "info", folder),
        "dry run of a rename": partial(run, *convert, *EDITS["rename"]),
        "of a drop": partial(run, *convert, "--drop", "model.layers.59.*"),
    }
    heading(f"{len(tensors):,} tensors in 163 shards", "", *jobs)
    ratios("time", race(jobs))


def main(scratch: Path) -> None:
    conversions(scratch)
    dry_run(scratch)
