"""Each job at two sizes, ten times apart: time and memory must grow no faster than the job.

Memory also has a cap, since a daemon that held a whole tensor would grow only as fast as the job.
"""

import json
import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks.harness import (
    BINARY,
    daemon,
    evict,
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
#: Past this many, the daemon asks the kernel to forget them.
REMEMBERED_SLICES = 50_000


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


def sharded(folder: Path, count: int) -> Path:
    folder.mkdir()
    for number in range(1, count + 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        sparse_checkpoint(folder / name, {f"t{number}": [1000]})
    return folder


def shards(folder: Path, count: int, cost: Cost) -> None:
    with measured(cost, sharded(folder / "in", count), "--output", folder / "out") as root:
        assert (root / "model/model.safetensors").read_bytes().endswith(bytes(1000 * count))
        run(BINARY, "commit", root)
    assert len(os.listdir(folder / "out")) == count + 1


def many_shards(folder: Path, count: int, cost: Cost) -> None:
    source = sharded(folder / "in", count)
    for number in range(count):
        (source / f"note{number}.txt").touch()
    with measured(cost, source) as root:
        assert (root / f"tensors/t{count}").read_bytes() == bytes(1000)
        assert (root / f"model/note{count - 1}.txt").exists()


def lone_shard(folder: Path, total: int, cost: Cost) -> None:
    sparse_checkpoint(folder / f"model-000001-of-{total:06}.safetensors", {"w": [1]})
    start = time.perf_counter()
    # No daemon outlives a refusal to be asked for its peak, so a limit stands in for the cap.
    command = ["prlimit", f"--data={8 << 20}", str(BINARY), "mount", str(folder), f"{folder}/mnt"]
    done = subprocess.run(command, capture_output=True, text=True)
    cost += [time.perf_counter() - start, 8]
    assert f"missing {total - 1} of {total} shards" in done.stderr, done.stderr
    assert len(done.stderr.splitlines()) < 25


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


def left_sidecars(folder: Path, count: int, cost: Cost) -> None:
    names = [f"t{number}" for number in range(count)]
    source = sparse_checkpoint(folder / "m.safetensors", {name: [1] for name in names})
    with measured(cost, source, "--output", source) as root:
        for name in names:
            os.rename(f"{root}/staging/{name}", f"{root}/staging/u{name}")
        seconds = run(BINARY, "commit", root)
        assert json.loads((root / f"staging/{names[-1]}.json").read_text())["shape"] == [1]
    # The renames have a job of their own, and here they would take ten times as long as the commit.
    cost[0] = seconds
    assert output(BINARY, "ls", source, "slices").count("u") == count


def metadata_keys(folder: Path, count: int, cost: Cost) -> None:
    metadata = {f"key{number}": f"value{number}" for number in range(count)}
    source = sparse_checkpoint(folder / "m", {"w": [1]}, metadata)
    with measured(cost, source, "--output", folder / "o.safetensors") as root:
        text = (root / "staging/__metadata__.json").read_bytes()
    assert json.loads(text) == metadata


def fortran_array(folder: Path, mebibytes: int, cost: Cost) -> None:
    shape, out = (1024, 256 * mebibytes), folder / "o.safetensors"
    array = np.lib.format.open_memmap(folder / "w.npy", "w+", "f4", shape, fortran_order=True)
    array[1, :] = np.arange(shape[1])
    array.flush()
    with measured(cost, sparse_checkpoint(folder / "m", {"b": [1]}), "--output", out) as root:
        run("cp", "--sparse=never", folder / "w.npy", root / "staging")
        run(BINARY, "commit", root)
    with safe_open(out, "np") as file:
        assert np.array_equal(file.get_slice("w")[:3], array[:3])


def look_ups(folder: Path, count: int, cost: Cost) -> None:
    with measured(cost, sparse_checkpoint(folder / "m", {"w": [count, 8]})) as root:
        counters = daemon(root) / "io"

        def requests_for(numbers: range) -> int:
            """A slice that the kernel still has takes no request to look up."""
            before = int(counters.read_text().split("syscr:")[1].split()[0])
            for number in numbers:
                assert os.stat(f"{root}/slices/w/{number}").st_size == 8
            return int(counters.read_text().split("syscr:")[1].split()[0]) - before

        requests_for(range(100))
        assert requests_for(range(100)) < 50, "requests do not tell what the kernel remembers"
        requests_for(range(100, count))
        # At the quick size, remembering them all would take too little memory to show.
        if count > REMEMBERED_SLICES:
            for first in range(0, 10_000, 100):
                if requests_for(range(first, first + 100)) > 50:
                    break
                time.sleep(0.1)
            else:
                raise AssertionError("the kernel was not asked to forget old slices")


def chain(folder: Path, edits: list[object], cost: Cost) -> NDArray[np.float32]:
    """What the edits make of a weight of zeros that has one infinity."""
    values = np.zeros((256, 1024), np.float32)
    values[0, 1] = -np.inf
    save_file({"l.weight": values}, folder / "m")
    with measured(cost, folder / "m", *edits) as root:
        found = np.fromfile(root / "tensors/l.weight", np.float32)
    assert found[1] == -np.inf
    return np.delete(found, 1)


def adapters(folder: Path, count: int, cost: Cost) -> None:
    shapes = {"A": (1, 1024), "B": (256, 1)}
    factors = {f"l.lora_{name}.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    save_file(factors, folder / "adapter")
    assert (chain(folder, ["--lora", folder / "adapter"] * count, cost) == count).all()


def blends(folder: Path, count: int, cost: Cost) -> None:
    # With nothing between them, they would make one blend.
    edit = ["--blend", folder / "m", "--weight", "0.1", "--set-metadata", "a=b"]
    assert not chain(folder, edit * count, cost).any()


def casts(folder: Path, count: int, cost: Cost) -> None:
    assert not chain(folder, ["--cast", "f64", "--cast", "f32"] * (count // 2), cost).any()


class Size(NamedTuple):
    amount: int
    #: The most MiB that the daemon may hold, at this size and at a tenth of it.
    cap: int


Job = Callable[[Path, int, Cost], None]

#: Each with its full size and its quick one.
JOBS: dict[str, tuple[Job, Size, Size]] = {
    "tensors, listed and indexed": (tensors, Size(1_000_000, 350), Size(20_000, 30)),
    "shards, merged and committed": (shards, Size(2000, 30), Size(1200, 30)),
    "shards and as many companions, mounted": (many_shards, Size(15_000, 60), Size(1500, 25)),
    "shards claimed by a lone one, refused": (lone_shard, Size(999_999, 8), Size(999_999, 8)),
    "GB of sparse checkpoint, sliced": (sparse, Size(1000, 25), Size(1000, 25)),
    "MB in one tensor, read and summarised": (one_tensor, Size(5000, 35), Size(4400, 35)),
    "staged renames, committed": (renames, Size(100_000, 400), Size(3000, 35)),
    "left-over sidecars, in a commit in place": (left_sidecars, Size(5000, 60), Size(1000, 30)),
    "metadata keys, read in staging": (metadata_keys, Size(1_000_000, 250), Size(200_000, 70)),
    "MiB in a Fortran-order array, imported": (fortran_array, Size(640, 100), Size(128, 100)),
    "distinct slices looked up": (look_ups, Size(1_000_000, 40), Size(55_000, 30)),
    "chained adapters, over an infinity": (adapters, Size(500, 400), Size(100, 120)),
    "chained blends, over an infinity": (blends, Size(500, 80), Size(100, 50)),
    "chained casts": (casts, Size(500, 140), Size(100, 70)),
}


def cost_of(job: Job, size: int, scratch: Path, spare: int) -> Cost:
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
        "cap",
    )
    # Room for the page cache of the largest job.
    spare = (
        0 if quick else min(6 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3)
    )
    # A program that was just linked is cached in large folios, which add 5 MiB to its peak.
    run("sync", BINARY)
    evict(BINARY)
    faults = []
    for label, (job, full_size, quick_size) in JOBS.items():
        size, cap = quick_size if quick else full_size
        # The shorter run is the noisier, so it gets a median.
        tenths = sorted(cost_of(job, size // 10, scratch, spare) for _ in range(1 if quick else 3))
        small_time, small_peak = tenths[len(tenths) // 2]
        seconds, peak = cost_of(job, size, scratch, spare)
        growth = (f"{seconds / small_time:.1f}x", f"{peak / small_peak:.1f}x")
        cells = (f"{seconds:.2f} s", growth[0], f"{peak:.0f} MiB", growth[1], f"{cap} MiB")
        row(f"{size:,} {label}", *cells)
        if max(peak, *(tenth[1] for tenth in tenths)) > cap:
            faults.append(f"{label}: memory is over its cap")
        # Quadratic growth would be 100x; this leaves room for noise and for caches.
        if peak > 12 * small_peak:
            faults.append(f"{label}: memory outgrows the job")
        if not quick and seconds > 25 * small_time:
            faults.append(f"{label}: time outgrows the job")
    assert not faults, "\n".join(faults)
