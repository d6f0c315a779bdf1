"""Casting, statistics and diff."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import harness
from .harness import BINARY, TENSOR, heading, mounted, race, ratios, run

WITH_TORCH = """
import sys, time, torch
from safetensors.torch import load_file, save_file
start = time.perf_counter()
tensors = load_file(sys.argv[1])
tensors = {n: t.bfloat16() if t.is_floating_point() else t for n, t in tensors.items()}
save_file(tensors, sys.argv[2])
print(time.perf_counter() - start)
"""
CAST = "as/bf16/model/model.safetensors"


def casting(scratch: Path) -> None:
    source, out, peaks = harness.model(), scratch / "out", []

    def afresh(job: Callable[[], float]) -> float:
        out.unlink(missing_ok=True)
        run("sync", "-f", scratch)
        harness.recycle_memory(2 * source.stat().st_size)
        return job()

    def with_torch() -> float:
        return float(harness.output(sys.executable, "-c", WITH_TORCH, source, out))

    def with_cat() -> float:
        peak = scratch / "peak"
        seconds = run(
            "sh", "-c", f"/usr/bin/time -f %M -o {peak} {BINARY} cat {source} {CAST} >{out}"
        )
        peaks.append(int(peak.read_text()) / 1024)
        return seconds

    def with_cp(*options: str) -> float:
        with mounted(source, scratch / "mnt", *options) as root:
            seconds = run("cp", root / CAST, out)
            peaks.append(harness.memory(harness.daemon(root)))
        return seconds

    jobs: dict[str, Callable[[], float]] = {
        "torch and safetensors": with_torch,
        "`safetfs cat`": with_cat,
    }
    jobs |= {"`cp` from a mount": with_cp, "with `--direct-io`": partial(with_cp, "--direct-io")}
    heading("Casting 1.6 GB from F32 to BF16 into a file", "", *jobs)
    ratios("time", race({name: partial(afresh, job) for name, job in jobs.items()}))
    print(f"\nPeak memory of safetfs: {max(peaks):.0f} MiB")


def scans(scratch: Path) -> None:
    source, other = harness.model(), scratch / "rounded.safetensors"
    copy = Path(shutil.copy(source, scratch / "copy.safetensors"))
    run("sh", "-c", f"{BINARY} cat {scratch / 'out'} as/f32/model/out.safetensors >{other}")
    run("sh", "-c", f"{BINARY} cat {source} tensors/{TENSOR} >{scratch / 'tensor'}; sync")

    def bare(*paths: Path) -> float:
        return sum(run("dd", f"if={path}", "of=/dev/null", "bs=1M") for path in paths)

    heading("Going through values, warm", "Job", "`dd bs=1M` of the same bytes", "safetfs")
    for label, paths, words in [
        (
            "`.stats.json` of 206 MB",
            [scratch / "tensor"],
            f"cat {source} slices/{TENSOR}/all.stats.json",
        ),
        ("`check --values`", [source], f"check --values {source}"),
        ("`diff`, all the same", [source, copy], f"diff {source} {copy}"),
        ("`diff`, all changed", [source, other], f"diff {source} {other}; [ $? = 1 ]"),
    ]:
        ratios(
            label,
            race(
                {
                    "bare": partial(bare, *paths),
                    "ours": partial(run, "sh", "-c", f"{BINARY} {words}"),
                }
            ),
        )


def main(scratch: Path) -> None:
    casting(scratch)
    scans(scratch)
