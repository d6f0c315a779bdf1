"""Times `from_pretrained` for each line of input: `python -m benchmarks.load_pretrained [install]`.

A line is the name of a library and a folder, or `save` and a folder to save the model of again. It
is a process of its own, since `safetfs.install()` has to come before the imports.
"""

import gc
import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import safetfs


def load(library: Any, folder: str) -> float:
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    start = time.perf_counter()
    model = library.AutoModel.from_pretrained(folder)
    # Its weights are mapped, and have not been read until they are used.
    for parameter in model.parameters():
        parameter.detach().sum()
    return time.perf_counter() - start


def save(folder: str) -> float:
    model = importlib.import_module("transformers").AutoModel.from_pretrained(folder)
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as out:
        start = time.perf_counter()
        model.save_pretrained(out)
        # safetfs waits for the disk, and safetensors does not.
        subprocess.run(["sync", *Path(out).iterdir()], check=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1:] == ["install"]:
        safetfs.install()
    for line in sys.stdin:
        name, folder = line.rstrip("\n").split(" ", 1)
        seconds = save(folder) if name == "save" else load(importlib.import_module(name), folder)
        # A mapping that is left would keep a mount busy, and its pages in the cache.
        gc.collect()
        print(seconds, flush=True)
