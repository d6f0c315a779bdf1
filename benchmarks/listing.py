"""`ls -l` of 100,000 tensors, beside the same names on the disk."""

import os
from functools import partial
from pathlib import Path

from . import harness
from .harness import heading, mounted, race, ratios, run


def main(scratch: Path) -> None:
    names = {f"model.layers.{number}.mlp.weight": [16] for number in range(100_000)}
    source, copy = harness.sparse_checkpoint(scratch / "many", names), scratch / "copy"
    copy.mkdir()
    with mounted(source, scratch / "mnt") as root:
        for name in os.listdir(root / "tensors"):
            os.mknod(copy / name)
        run("cat", root / "index.json")
        peak = harness.memory(harness.daemon(root))
    os.sync()

    def through_mount(passes: int) -> float:
        with mounted(source, scratch / "mnt") as root:
            return [run("ls", "-l", root / "tensors") for _ in range(passes)][-1]

    jobs = {
        "disk, cached": partial(run, "ls", "-l", copy),
        "safetfs, first": partial(through_mount, 1),
        "safetfs, repeated": partial(through_mount, 2),
    }
    heading("`ls -l` of 100,000 tensors and their sidecars", "", *jobs)
    ratios("time", race(jobs))
    print(f"\nDaemon's peak with 100,000 tensors, listed and indexed: {peak:.0f} MiB")
