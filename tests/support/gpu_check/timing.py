"""Times a load against safetensors, the storage and a copy from pinned memory."""

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import safetfs
import torch


def storage(path: Path) -> None:
    """The file read by many threads, and thrown away."""
    count, chunk = min(16, 2 * (os.cpu_count() or 1)), 8 << 20
    with open(path, "rb") as file, ThreadPoolExecutor(count) as pool:

        def read(first: int) -> None:
            buffer = np.empty(chunk, np.uint8)
            for offset in range(first * chunk, path.stat().st_size, count * chunk):
                os.preadv(file.fileno(), [buffer.data], offset)

        list(pool.map(read, range(count)))


def race(path: Path, device: str, rounds: int) -> None:
    is_cuda, piece = device.startswith("cuda"), min(256 << 20, path.stat().st_size)
    host = torch.ones(piece, dtype=torch.uint8, pin_memory=is_cuda)
    target = torch.ones(piece, dtype=torch.uint8, device=device)

    def copy() -> None:
        for offset in range(0, path.stat().st_size, piece):
            length = min(piece, path.stat().st_size - offset)
            target[:length].copy_(host[:length], non_blocking=True)

    def theirs(backend: str) -> object:
        tensors = safetensors.torch.load_file(path, device, backend=backend)
        # On the CPU a mapping has read nothing yet.
        return (
            [t.clone() for t in tensors.values()]
            if (device, backend) == ("cpu", "mmap")
            else tensors
        )

    loaders: dict[str, Callable[[], object]] = {
        "safetfs": lambda: safetfs.load_state_dict(path, "pt", device),
        "safetensors mmap": lambda: theirs("mmap"),
        "safetensors pread": lambda: theirs("pread"),
        "storage": lambda: storage(path),
        "pinned copy": copy,
    }

    def timed(load: Callable[[], object], is_cold: bool) -> float:
        if is_cold:
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if is_cuda:
            torch.cuda.empty_cache()
        start = time.perf_counter()
        kept = load()
        if device != "cpu":
            torch.accelerator.synchronize(device)
        elapsed = time.perf_counter() - start
        del kept
        return elapsed

    columns = ["Cache", *loaders, "over safetensors (target 2x)", "of the limit (target 80%)"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for state in ["warm", "cold"][: 1 + hasattr(os, "posix_fadvise")]:
        runs = [
            [timed(load, state == "cold") for load in loaders.values()] for _ in range(rounds + 1)
        ]
        times = [statistics.median(column) for column in zip(*runs[1:], strict=True)]
        cells = [f"{each:.3f} s" for each in times]
        cells += [f"{min(times[1:3]) / times[0]:.2f}x", f"{max(times[3:]) / times[0]:.0%}"]
        print(f"| {state} | {' | '.join(cells)} |")
