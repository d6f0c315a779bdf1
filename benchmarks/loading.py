"""Loading a whole model into Python, and a few rows of it."""

import gc
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import safetfs
from huggingface_hub import hf_hub_download

from . import harness
from .harness import TENSOR, evict, heading, mounted, race, ratios, row, run
from .loaders import LOADERS


def whole_model(scratch: Path) -> None:
    source, peaks = harness.model(), {}
    with ExitStack() as stack:
        root = stack.enter_context(mounted(source, scratch / "mnt"))
        workers = {}
        for name in LOADERS:
            command = [
                sys.executable,
                "-m",
                "benchmarks.loaders",
                name,
                str(root if "mount" in name else source),
            ]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            workers[name] = stack.enter_context(worker)

        def load(name: str, is_cold: bool) -> float:
            worker = workers[name]
            assert worker.stdin
            assert worker.stdout
            if is_cold:
                evict(source)
            harness.recycle_memory(2 * source.stat().st_size)
            print(file=worker.stdin, flush=True)
            seconds, peaks[name] = map(float, worker.stdout.readline().split())
            # Let it give its memory back before the next one starts.
            time.sleep(0.1)
            return seconds

        cold = race({name: partial(load, name, True) for name in LOADERS})
        run("cat", source)
        warm = race({name: partial(load, name, False) for name in LOADERS})

    bare, size = next(iter(LOADERS)), source.stat().st_size / 2**20
    title = f"1.6 GB into owned memory; bare: {warm[bare]:.2f} s warm, {cold[bare]:.2f} s cold"
    heading(title, "Loader", "warm", "cold", "peak memory over the tensors")
    for name in LOADERS:
        figures = (warm[name] / warm[bare], cold[name] / cold[bare], peaks[name] / size)
        row(name, *(f"{figure:.2f}x" for figure in figures))


def four_rows() -> None:
    source = harness.model()

    def read(module: Any, framework: str, backend: str) -> float:
        start = time.perf_counter()
        for _ in range(20):
            with module.safe_open(source, framework, backend=backend) as file:
                file.get_slice(TENSOR)[1000:1004].sum()
        return (time.perf_counter() - start) / 20

    peers = {
        "safetensors, mmap": (safetensors, "mmap"),
        "safetfs, mmap": (safetfs, "mmap"),
        "safetfs, pread": (safetfs, "pread"),
    }
    heading("Four rows of a 206 MB tensor, open included", "Framework", *peers)
    for framework in ("np", "pt"):
        ratios(
            framework,
            race({name: partial(read, m, framework, b) for name, (m, b) in peers.items()}),
        )


def from_pretrained(scratch: Path) -> None:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    hf_hub_download(harness.MODEL, "config.json")
    shards = scratch / "shards"
    with mounted(
        harness.model().parent, scratch / "mnt", "--output", shards, "--max-shard-size=400MB"
    ):
        pass

    def load(folder: Path) -> float:
        start = time.perf_counter()
        # Its weights are mapped, and have not been read until they are used.
        for parameter in AutoModel.from_pretrained(folder).parameters():
            parameter.detach().sum()
        return time.perf_counter() - start

    def merged(loads: int) -> float:
        with mounted(shards, scratch / "mnt") as root:
            seconds = [load(root / "model") for _ in range(loads)][-1]
            gc.collect()
        return seconds

    jobs = {
        "the shards": partial(load, shards),
        "model/, first": partial(merged, 1),
        "model/, repeated": partial(merged, 2),
    }
    heading("`from_pretrained` on five shards, then a sum of every weight", "", *jobs)
    ratios("time", race(jobs))


def main(scratch: Path) -> None:
    whole_model(scratch)
    four_rows()
    from_pretrained(scratch)
