"""PyTorch files as sources, beside torch."""

import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from support.servers.isolation import isolated
from support.servers.web import Web

from . import harness
from .converting import Writers
from .harness import BINARY, heading, race, ratios, row, run

SCRIPT = """
import os, sys, time, torch
from safetensors.torch import save_file
start = time.perf_counter()
save_file({n: t.contiguous() for n, t in torch.load(sys.argv[1]).items()}, sys.argv[2])
"""


def opening(scratch: Path, file: Path) -> None:
    with harness.mounted(file, scratch / "mnt") as point:
        read = int((harness.daemon(point) / "io").read_text().split()[1])
    with Web(file.parent) as web, patch.dict(os.environ, isolated(scratch), clear=True):
        run(BINARY, "info", f"{web.url}/{file.name}")
    fetched = sum(request.sent for request in web.requests)
    heading("Opening the .bin", "From", "Read", "Requests")
    row("A local file, by a mount's daemon", f"{read / 1000:.0f} kB", "")
    row("A web server", f"{fetched / 1000:.0f} kB", str(len(web.requests)))


def main(scratch: Path) -> None:
    tensors, plain, transposed = (
        load_file(harness.model()),
        scratch / "m.bin",
        scratch / "transposed.bin",
    )
    torch.save({name: each.clone() for name, each in tensors.items()}, plain)
    by_columns = {name: each.t().contiguous().t() for name, each in tensors.items()}
    torch.save({name: each.clone() for name, each in by_columns.items()}, transposed)
    del tensors, by_columns
    opening(scratch, plain)
    writers = Writers(scratch, plain.stat().st_size)
    columns = ["`cp` and `sync`", "`torch.load` and `save_file`", "`convert`"]
    heading("1.6 GB from .bin to safetensors", "Its matrices are", *columns, "over the script")
    ours = []
    for label, source in [("contiguous", plain), ("all transposed", transposed)]:
        jobs = [partial(writers.copy, source), partial(writers.script, SCRIPT, source)]
        jobs += [partial(writers.convert, source)]
        times = race(dict(zip(columns, jobs, strict=True)))
        ratios(label, times, f"{times['`convert`'] / times[columns[1]]:.2f}x")
        ours.append(times["`convert`"])
    print(f"\nTransposed over contiguous: {ours[1] / ours[0]:.2f}x")
    writers.print_peaks()
