"""Python's masks and lists against reading the tensor and indexing it, and how soon Ctrl-C acts."""

import os
import signal
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import safetfs
import safetfs.numpy

from benchmarks.harness import heading, memory, row, sparse_checkpoint

COLUMNS = 4096
#: What any call may take, however small its job: threads, buffers and imports.
SPARE_MIB, SPARE_SECONDS = 16, 0.01


def mask(share: float, numbers: np.random.Generator, rows: int) -> Any:
    return numbers.integers(1000, size=(rows, COLUMNS), dtype=np.uint16) < 1000 * share


INDICES: dict[str, Callable[[np.random.Generator, int], Any]] = {
    "a mask of half the elements": partial(mask, 0.5),
    "a mask of all of them": partial(mask, 1),
    "a mask of 1 in 10": partial(mask, 0.1),
    "a mask of 1 in 1,000": partial(mask, 0.001),
    "every row, shuffled": lambda numbers, rows: numbers.permutation(rows),
    "every other column of those": lambda numbers, rows: np.s_[numbers.permutation(rows), ::2],
    "every column, shuffled": lambda numbers, rows: np.s_[:, numbers.permutation(COLUMNS)],
    "1 element in 20, at random": lambda numbers, rows: tuple(
        numbers.integers(size, size=rows * COLUMNS // 20) for size in (rows, COLUMNS)
    ),
}


def cost(path: Path, label: str, rounds: int, reads_whole: bool) -> tuple[float, float]:
    """The median time, and how many MiB the first round adds to the peak."""
    file, process = safetfs.safe_open(path, "np"), Path("/proc/self")
    index = INDICES[label](np.random.default_rng(0), file.get_slice("w").get_shape()[0])
    # This sets the process's own peak back to what it holds now.
    (process / "clear_refs").write_text("5")
    before, times, peaks = memory(process), [], []
    for _ in range(rounds):
        start = time.perf_counter()
        (file.get_tensor("w") if reads_whole else file.get_slice("w"))[index]
        times.append(time.perf_counter() - start)
        peaks.append(memory(process) - before)
    return statistics.median(times), peaks[0]


def masks_and_lists(scratch: Path, quick: bool) -> None:
    heading(
        f"Indexing F32 [rows, {COLUMNS}], over reading it and indexing it in NumPy",
        *("Index", "rows", "time", "over NumPy's", "memory", "over NumPy's"),
    )
    # A new process's first rounds can be several times slower, as its memory is new to the machine.
    job = partial(cost, scratch / "m", rounds=3 if quick else 9)
    # A process for each, so that none inherits another's free memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for rows in [1000] if quick else [2000, 20_000]:
            safetfs.numpy.save_file({"w": np.ones((rows, COLUMNS), np.float32)}, scratch / "m")
            for label in INDICES:
                seconds, peak = pool.submit(job, label, reads_whole=False).result()
                base_seconds, base_peak = pool.submit(job, label, reads_whole=True).result()
                time_cells = f"{seconds * 1000:.0f} ms", f"{seconds / base_seconds:.2f}x"
                row(label, f"{rows:,}", *time_cells, f"{peak:.0f} MiB", f"{peak / base_peak:.2f}x")
                assert peak < 2 * base_peak + SPARE_MIB
                assert quick or seconds < 2.5 * base_seconds + SPARE_SECONDS


def seconds_to_stop(call: Callable[[], object]) -> float:
    delay = 0.2
    timer = threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT])
    # A job in the background starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.perf_counter()
    try:
        timer.start()
        call()
    except KeyboardInterrupt:
        return time.perf_counter() - start - delay
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    raise AssertionError("the call ended before it could be interrupted")


def ctrl_c(scratch: Path, quick: bool) -> None:
    heading("Ctrl-C in a read of U8 [rows, 65536]", "Index", "GiB", "stops in")
    indices = {
        "[:, ::2047]": np.s_[:, ::2047],
        "[::-1, ::9000]": np.s_[::-1, ::9000],
        "[:, 5]": np.s_[:, 5],
        "a list of 33 columns": np.s_[:, range(0, 1 << 16, 2047)],
    }
    for gibibytes in [80] if quick else [80, 800]:
        path = sparse_checkpoint(scratch / "sparse", {"w": [gibibytes << 14, 1 << 16]})
        view = safetfs.safe_open(path, "np").get_slice("w")
        for label, index in indices.items():
            seconds = seconds_to_stop(partial(view.__getitem__, index))
            row(label, str(gibibytes), f"{seconds:.2f} s")
            assert quick or seconds < 0.5


def main(scratch: Path, quick: bool) -> None:
    masks_and_lists(scratch, quick)
    ctrl_c(scratch, quick)
