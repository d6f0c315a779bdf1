"""Commits, and writes into staging."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from . import harness
from .harness import BINARY, TENSOR, heading, mounted, race, ratios, run

LOAD_AND_SAVE = """
import os, sys, time
from safetensors.numpy import load_file, save_file
start = time.perf_counter()
save_file(load_file(sys.argv[1]), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
EDITS = {
    "rename": f"mv {TENSOR} renamed",
    "metadata": """echo '{"format": "pt", "note": "edited"}' >__metadata__.json""",
    "drop a tensor": "rm classification_head.out_proj.bias",
}


def commits(folder: Path, title: str, edits: list[str], with_safetensors: bool) -> None:
    source, out = Path(shutil.copy(harness.model(), folder)), folder / "out.safetensors"
    peaks: dict[str, float] = {}

    def afresh() -> None:
        out.unlink(missing_ok=True)
        run("sync", "-f", folder)
        harness.recycle_memory(2 * source.stat().st_size)

    def copy() -> float:
        afresh()
        return run("cp", "--reflink=never", source, out) + run("sync", out)

    def load_and_save() -> float:
        afresh()
        seconds, peak = harness.output(sys.executable, "-c", LOAD_AND_SAVE, source, out).split()
        peaks["safetensors"] = int(peak) / 1024
        return float(seconds)

    def commit(edit: str) -> float:
        afresh()
        with mounted(source, folder / "mnt", "--output", out) as root:
            run("sh", "-c", f"cd {root}/staging && {EDITS[edit]}")
            seconds = run(BINARY, "commit", root)
            peaks["safetfs"] = max(peaks.get("safetfs", 0), harness.memory(harness.daemon(root)))
        return seconds

    jobs: dict[str, Callable[[], float]] = {
        "cp, sync": copy,
        **{edit: partial(commit, edit) for edit in edits},
    }
    if with_safetensors:
        jobs["safetensors load, save, fsync"] = load_and_save
    heading(title, "", *jobs)
    ratios("1.6 GB", race(jobs))
    print("\nPeak memory:", ", ".join(f"{name} {peak:.0f} MiB" for name, peak in peaks.items()))
    out.unlink()
    source.unlink()


def shards_in_place(folder: Path, shard_size: int = 160_000_000) -> None:
    source, copied = folder / "sharded", folder / "copied"
    source.mkdir()
    data = np.random.default_rng(0).integers(0, 256, shard_size // 4, np.uint8)
    homes: dict[str, str] = {}
    for number in range(1, 11):
        name = f"model-{number:05}-of-00010.safetensors"
        tensors = {f"layers.{number}.{part}": data for part in "qkvo"}
        save_file(tensors, source / name)
        homes |= dict.fromkeys(tensors, name)
    index = json.dumps({"metadata": {}, "weight_map": homes})
    (source / "model.safetensors.index.json").write_text(index)

    def afresh() -> None:
        shutil.rmtree(copied, ignore_errors=True)
        run("sync", "-f", folder)
        harness.recycle_memory(20 * shard_size)

    def copy() -> float:
        afresh()
        return run("cp", "-r", "--reflink=never", source, copied) + run("sync", *copied.iterdir())

    def commit() -> float:
        afresh()
        with mounted(source, folder / "mnt", "--output", source) as root:
            (root / "staging/layers.5.q").write_bytes(data.tobytes())
            return run(BINARY, "commit", root)

    jobs = {"cp -r, sync": copy, "change one tensor": commit}
    heading("Committing to a folder of 10 shards in place", "", *jobs)
    ratios(f"{shard_size / 1e8:.2g} GB", race(jobs))
    shutil.rmtree(copied, ignore_errors=True)
    shutil.rmtree(source)


def staged_writes(scratch: Path) -> None:
    def dd(path: Path, block: int, *more: str) -> float:
        count = (256 << 20) // block
        seconds = run("dd", "if=/dev/zero", f"of={path}", f"bs={block}", f"count={count}", *more)
        path.unlink()
        os.sync()
        time.sleep(0.1)
        return seconds

    source = harness.ROOT / "examples/tiny.safetensors"
    with mounted(source, scratch / "mnt", "--output", scratch / "small.safetensors") as root:
        heading("Writing 256 MiB with `dd`", "Blocks", "bare disk", "staging")
        for label, block in (("4k", 4096), ("1M", 1 << 20)):
            for more in ([], ["conv=fsync"]):
                paths = (scratch / "bare", root / "staging/new")
                jobs = {str(path): partial(dd, path, block, *more) for path in paths}
                ratios(" ".join([label, *more]), race(jobs))


def main(scratch: Path) -> None:
    commits(scratch, "Committing", ["rename", "drop a tensor"], with_safetensors=True)
    shards_in_place(scratch)
    staged_writes(scratch)
    if os.geteuid() != 0:
        print("\nXFS was not measured: mounting its image needs root")
        return
    image, folder = scratch / "xfs.img", scratch / "xfs"
    folder.mkdir()
    run("truncate", "-s", "5G", image)
    run("mkfs.xfs", "-q", image)
    run("mount", "-o", "loop", image, folder)
    try:
        commits(folder, "Committing on XFS", ["rename", "metadata"], with_safetensors=False)
    finally:
        run("umount", "-l", folder)
