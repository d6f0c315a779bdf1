"""`safetfs convert`, beside the script that people would otherwise write."""

import shutil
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


def main(scratch: Path) -> None:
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
