"""One timed load in a process of its own: `python -m benchmarks.loaders NAME PATH`."""

import importlib
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .harness import memory


def bare(module: Any, path: str) -> object:
    buffer, count = np.empty(os.path.getsize(path), np.uint8), os.cpu_count() or 1
    step = -(-len(buffer) // count)
    with open(path, "rb") as file, ThreadPoolExecutor(count) as pool:
        parts = range(0, len(buffer), step)
        list(pool.map(lambda at: os.preadv(file.fileno(), [buffer[at:][:step].data], at), parts))
    return buffer


def load_file(backend: str, module: Any, path: str) -> object:
    return module.load_file(path, backend=backend)


def cloned(module: Any, path: str) -> object:
    return [tensor.clone() for tensor in module.load_file(path).values()]


def fast(module: Any, path: str) -> object:
    loader = module.SafeTensorsFileLoader(None, "cpu", nogds=True)
    loader.add_filenames({0: [path]})
    files = loader.copy_files_to_device()
    return loader, files, [files.get_tensor(name) for name in loader.get_keys()]


def streamed(module: Any, path: str) -> object:
    with module.SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return [tensor.clone() for _, tensor in streamer.get_tensors()]


#: What each imports before the clock starts, and how it gets tensors into memory that they own.
LOADERS: dict[str, tuple[str, Callable[[Any, str], object]]] = {
    "bare parallel pread": ("numpy", bare),
    "safetfs, NumPy": ("safetfs.numpy", partial(load_file, "pread")),
    "safetfs, NumPy, through a mount": ("safetfs.numpy", partial(load_file, "pread")),
    "safetfs, torch": ("safetfs.torch", partial(load_file, "pread")),
    "safetensors, NumPy, mmap": ("safetensors.numpy", partial(load_file, "mmap")),
    "safetensors, NumPy, pread": ("safetensors.numpy", partial(load_file, "pread")),
    "safetensors, torch, mmap, cloned": ("safetensors.torch", cloned),
    "safetensors, torch, pread": ("safetensors.torch", partial(load_file, "pread")),
    "fastsafetensors": ("torch fastsafetensors", fast),
    "runai-model-streamer, cloned": ("runai_model_streamer", streamed),
}

if __name__ == "__main__":
    names, load = LOADERS[sys.argv[1]]
    imported = [importlib.import_module(name) for name in names.split()][-1]
    # One process imports, and each request is timed in a fork of it, which starts with no tensors.
    for _ in sys.stdin:
        if os.fork() == 0:
            before, start = memory(Path("/proc/self"), "VmRSS"), time.perf_counter()
            kept = load(imported, sys.argv[2])
            print(time.perf_counter() - start, memory(Path("/proc/self")) - before, flush=True)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(1)
