"""Each job at two sizes, ten times apart: time and memory must grow no faster than the job."""

import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import (
    BINARY,
    daemon,
    heading,
    memory,
    mounted,
    output,
    recycle_memory,
    row,
    run,
    sparse_checkpoint,
)

#: Seconds, and the daemon's peak in MiB.
Cost = list[float]


@contextmanager
def measured(cost: Cost, source: Path, *options: object) -> Iterator[Path]:
    start = time.perf_counter()
    with mounted(source, source.with_name("mnt"), *options) as root:
        yield root
        peak = memory(daemon(root))
    cost += [time.perf_counter() - start, peak]


def tensors(folder: Path, count: int, cost: Cost) -> None:
    source = sparse_checkpoint(folder / "m", {f"t{number}": [1] for number in range(count)})
    with measured(cost, source) as root:
        assert len(os.listdir(root / "tensors")) == 2 * count + 1
        assert (root / "index.json").read_bytes().count(b'"offset"') == count
        assert (root / f"tensors/t{count - 1}").read_bytes() == b"\0"


def shards(folder: Path, count: int, cost: Cost) -> None:
    (folder / "in").mkdir()
    for number in range(1, count + 1):
        name = f"in/model-{number:05}-of-{count:05}.safetensors"
        sparse_checkpoint(folder / name, {f"t{number}": [1000]})
    with measured(cost, folder / "in", "--output", folder / "out") as root:
        assert (root / "model/model.safetensors").read_bytes().endswith(bytes(1000 * count))
    assert len(os.listdir(folder / "out")) == count + 1


def marked(source: Path) -> Path:
    with open(source, "r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"end")
    return source


def sparse(folder: Path, gigabytes: int, cost: Cost) -> None:
    sizes = {f"t{number}": [1000, 1_000_000] for number in range(gigabytes)}
    with measured(cost, marked(sparse_checkpoint(folder / "m", sizes))) as root:
        for name in sizes:
            last = (root / f"slices/{name}/::-250,-3:").read_bytes()
        assert last == b"end" + bytes(9)


def one_tensor(folder: Path, megabytes: int, cost: Cost) -> None:
    source = marked(sparse_checkpoint(folder / "m", {"w": [megabytes, 1_000_000]}))
    with measured(cost, source, "--direct-io") as root:
        run("dd", f"if={root}/tensors/w", "of=/dev/null", "bs=1M")
        assert output("tail", "-c3", root / "tensors/w") == "end"
        stats = json.loads((root / "slices/w/all.stats.json").read_text())
        assert (stats["count"], stats["count"] - stats["zeros"]) == (megabytes * 10**6, 3)


def renames(folder: Path, count: int, cost: Cost) -> None:
    source = sparse_checkpoint(folder / "m", {f"t{number}": [1] for number in range(count)})
    with measured(cost, source, "--output", folder / "o.safetensors") as root:
        for number in range(count):
            os.rename(f"{root}/staging/t{number}", f"{root}/staging/u{number}")
        run(BINARY, "commit", root)
    assert output(BINARY, "ls", folder / "o.safetensors", "slices").count("u") == count


def look_ups(folder: Path, count: int, cost: Cost) -> None:
    with measured(cost, sparse_checkpoint(folder / "m", {"w": [count, 8]})) as root:
        for number in range(count):
            assert os.stat(f"{root}/slices/w/{number}").st_size == 8
    assert cost[-1] < 64, "the daemon remembers too many slices"


#: Each with its full size and its quick one.
JOBS: dict[str, tuple[Callable[[Path, int, Cost], None], int, int]] = {
    "tensors, listed and indexed": (tensors, 1_000_000, 20_000),
    "shards, merged and committed": (shards, 2000, 1200),
    "GB of sparse checkpoint, sliced": (sparse, 1000, 1000),
    "MB in one tensor, read and summarised": (one_tensor, 5000, 4400),
    "staged renames, committed": (renames, 100_000, 3000),
    "distinct slices looked up": (look_ups, 1_000_000, 70_000),
}


def cost_of(job: Callable[[Path, int, Cost], None], size: int, scratch: Path, spare: int) -> Cost:
    cost = Cost()
    recycle_memory(spare)
    with TemporaryDirectory(dir=scratch) as folder:
        job(Path(folder), size, cost)
    return cost


def main(scratch: Path, quick: bool) -> None:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    heading(
        "Scale, under a soft limit of 1,024 open files",
        "Job",
        "time",
        "over a tenth's",
        "peak",
        "over a tenth's",
    )
    # Room for the page cache of the largest job.
    spare = (
        0 if quick else min(6 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3)
    )
    for label, (job, full_size, quick_size) in JOBS.items():
        size = quick_size if quick else full_size
        # The shorter run is the noisier, so it gets a median.
        tenths = sorted(cost_of(job, size // 10, scratch, spare) for _ in range(1 if quick else 3))
        small_time, small_peak = tenths[len(tenths) // 2]
        seconds, peak = cost_of(job, size, scratch, spare)
        growth = (f"{seconds / small_time:.1f}x", f"{peak / small_peak:.1f}x")
        row(f"{size:,} {label}", f"{seconds:.2f} s", growth[0], f"{peak:.0f} MiB", growth[1])
        # Quadratic growth would be 100x; this leaves room for noise and for caches.
        assert peak < 12 * small_peak
        assert quick or seconds < 25 * small_time
