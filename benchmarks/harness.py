"""Timing contenders in turn, so that a noisy moment hits them all."""

import json
import math
import os
import random
import statistics
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parents[1]
BINARY = Path(os.environ.get("SAFETFS", ROOT / "target/release/safetfs"))
ROUNDS = 3
#: Whether the suites that can should use tiny inputs, which only shows that they work.
IS_TRIAL = False
MODEL = "facebook/bart-large-mnli"
#: The largest tensor of the model: F32 [50265, 1024], 206 MB.
TENSOR = "model.shared.weight"


def model() -> Path:
    return Path(hf_hub_download(MODEL, "model.safetensors"))


def run(*words: object) -> float:
    """Runs a command with its output discarded, and returns its time."""
    start = time.perf_counter()
    done = subprocess.run(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    elapsed = time.perf_counter() - start
    if done.returncode:
        raise SystemExit(f"{words} failed: {done.stderr.decode()}")
    return elapsed


def output(*words: object) -> str:
    return subprocess.check_output(list(map(str, words)), text=True)


def race(contenders: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Each contender's median. A first round only warms up.

    The order is shuffled, so that none always inherits the caches of the same neighbour.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name in random.sample(list(contenders), len(contenders)):
            times[name].append(contenders[name]())
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.4g} ms" if seconds < 5 else f"{seconds:.1f} s"


def ratios(label: str, times: Mapping[str, float], *more: str) -> None:
    """A row of the first contender's time, and the others' as multiples of it."""
    base, *others = times.values()
    row(label, duration(base), *(f"{each / base:.2f}x" for each in others), *more)


def recycle_memory(size: int) -> None:
    """Uses and frees memory, so that a job's time does not depend on which one ran before it.

    In a virtual machine, memory that was just in use can be several times cheaper to get again.
    """
    np.ones(size, np.uint8)


def evict(path: Path) -> None:
    """Drops one file from the page cache, and leaves the rest of the machine's alone."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def mounted(source: Path | str, point: Path, *options: object) -> Iterator[Path]:
    run(BINARY, "mount", source, point, *options)
    try:
        yield point
    finally:
        run(BINARY, "unmount", point)


def daemon(point: Path) -> Path:
    report = json.loads(output(BINARY, "status", point, "--json"))
    return Path("/proc", str(report["mounts"][0]["pid"]))


def memory(process: Path, field: str = "VmHWM") -> float:
    """In MiB: by default, the most that a process has held."""
    return int((process / "status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def sparse_checkpoint(
    path: Path, sizes: Mapping[str, Sequence[int]], metadata: Mapping[str, str] | None = None
) -> Path:
    """A checkpoint of U8 zeros that takes no room on disk."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, shape in sizes.items():
        start, end = end, end + math.prod(shape)
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return path
