"""Loading a whole model into Python, and a few rows of it."""

import importlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import safetfs
import safetfs.torch
from huggingface_hub import hf_hub_download
from support.servers.hub import Hub
from support.servers.isolation import isolated

from . import harness
from .harness import evict, heading, mounted, race, ratios, row, run
from .loaders import LOADERS

Ask = Callable[[str], str]


@contextmanager
def worker(module: str, *words: object) -> Iterator[Ask]:
    """Runs a module of this folder, which answers each line with one of its own."""
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, words)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def ask(line: str) -> str:
            assert it.stdin
            assert it.stdout
            print(line, file=it.stdin, flush=True)
            return str(it.stdout.readline())

        yield ask


def whole_model(scratch: Path) -> None:
    source, peaks = harness.model(), {}
    with ExitStack() as stack:
        root = stack.enter_context(mounted(source, scratch / "mnt"))
        workers = {
            name: stack.enter_context(worker("loaders", name, root if "mount" in name else source))
            for name in LOADERS
        }

        def load(name: str, is_cold: bool) -> float:
            if is_cold:
                evict(source)
            harness.recycle_memory(2 * source.stat().st_size)
            seconds, peaks[name] = map(float, workers[name]("").split())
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


def sharded_unet(folder: Path) -> Path:
    """Stable Diffusion's UNet at half its width: 686 tensors and 0.9 GB, in five shards."""
    diffusers, torch = map(importlib.import_module, ("diffusers", "torch"))
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(
            block_out_channels=[160, 320, 640, 640], cross_attention_dim=768
        )
    for parameter in unet.to_empty(device="cpu").parameters():
        parameter.detach().fill_(1)
    unet.save_pretrained(folder, max_shard_size="200MB")
    run("sync", *folder.iterdir())
    return folder


def sharded_bart(folder: Path) -> Path:
    hf_hub_download(harness.MODEL, "config.json")
    run(harness.BINARY, "convert", harness.model().parent, folder, "--max-shard-size=400MB")
    return folder


def from_pretrained(scratch: Path) -> None:
    bart, hub = sharded_bart(scratch / "bart"), harness.model().parent
    shards = {"transformers": bart, "diffusers": sharded_unet(scratch / "unet")}

    def warm(ask: Ask, library: str, folder: Path) -> float:
        run("cat", *folder.glob("*.safetensors"))
        return float(ask(f"{library} {folder}"))

    def cold(ask: Ask, library: str, folder: Path) -> float:
        for file in folder.iterdir():
            evict(file)
        harness.recycle_memory(4 << 30)
        return float(ask(f"{library} {folder}"))

    def merged(ask: Ask, library: str, folder: Path) -> float:
        run("cat", *folder.glob("*.safetensors"))
        harness.recycle_memory(4 << 30)
        with mounted(folder, scratch / "mnt") as root:
            return float(ask(f"{library} {root / 'model'}"))

    title = "`from_pretrained`, then a sum of every weight"
    heading(title, "Library", "From", "safetensors", "after install()", "against the shards")
    with worker("load_pretrained") as plain, worker("load_pretrained", "install") as installed:
        for library, folder in shards.items():
            cases = {
                "five shards": (warm, folder),
                "five shards, cold": (cold, folder),
                "model/ of those, first": (merged, folder),
            }
            if library == "transformers":
                cases["the Hub's one file"] = (warm, hub)
            times = race(
                {
                    f"{case} {side}": partial(job, ask, library, source)
                    for case, (job, source) in cases.items()
                    for side, ask in (("before", plain), ("after", installed))
                }
            )
            for case in cases:
                before, after = times[f"{case} before"], times[f"{case} after"]
                factors = (after / before, after / times["five shards before"])
                row(library, case, f"{before * 1000:.0f} ms", *(f"{f:.2f}x" for f in factors))


def other_sources(scratch: Path) -> None:
    """It follows `from_pretrained`, which has made the shards."""
    torch = importlib.import_module("torch")
    bart, pickled = scratch / "bart", scratch / "pickled"
    pickled.mkdir()
    shutil.copy(bart / "config.json", pickled)
    torch.save(safetfs.torch.load_file(harness.model()), pickled / "pytorch_model.bin")
    shutil.copytree(bart, scratch / "hub/org/model/main", copy_function=os.link)

    def load(ask: Ask, source: Path | str, *options: str) -> float:
        harness.recycle_memory(4 << 30)
        with mounted(source, scratch / "mnt", *options) as root:
            return float(ask(f"transformers {root / 'model'}"))

    def save(ask: Ask) -> float:
        harness.recycle_memory(4 << 30)
        return float(ask(f"save {bart}"))

    jobs: dict[str, Callable[[Ask], float]] = {
        "`model/` with `--cast bf16`": lambda ask: load(ask, bart, "--cast=bf16"),
        "`model/` of a `.bin`": lambda ask: load(ask, pickled),
        "`model/` from the Hub, cached": lambda ask: load(ask, "hf://org/model"),
        "`save_pretrained` and `sync`": save,
    }
    heading("Other sources, and saving", "transformers", "safetensors", "after install()")
    with (
        Hub(scratch / "hub") as hub,
        patch.dict(os.environ, isolated(scratch) | {"HF_ENDPOINT": hub.url}, clear=True),
        worker("load_pretrained") as plain,
        worker("load_pretrained", "install") as installed,
    ):
        for label, job in jobs.items():
            ratios(label, race({"before": partial(job, plain), "after": partial(job, installed)}))


def main(scratch: Path) -> None:
    whole_model(scratch)
    from_pretrained(scratch)
    other_sources(scratch)
