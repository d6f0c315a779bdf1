"""One load of a remote model, in a process of its own. It prints its seconds and spare MiB.

python -m benchmarks.remote_loaders LOADER SOURCE
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .harness import memory

Loader = Callable[[str], list[torch.Tensor]]


def load_file() -> Loader:
    import safetfs.torch

    return lambda source: list(safetfs.torch.load_file(source, backend="pread").values())


def from_pretrained() -> Loader:
    from transformers import BartForSequenceClassification, logging

    logging.disable_progress_bar()

    def load(source: str) -> list[torch.Tensor]:
        tensors = list(BartForSequenceClassification.from_pretrained(source).state_dict().values())
        # They may only be mapped so far. Four threads fault them in, as a move to a GPU would.
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(torch.sum, tensors))
        return tensors

    return load


def runai() -> Loader:
    from runai_model_streamer import SafetensorsStreamer

    def load(source: str) -> list[torch.Tensor]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(source)
            # Its tensors are views of a buffer that it uses again.
            return [tensor.clone() for _, tensor in streamer.get_tensors()]

    return load


if __name__ == "__main__":
    makers = [load_file, from_pretrained, runai]
    loader = {maker.__name__: maker for maker in makers}[sys.argv[1]]()
    before, start = memory(Path("/proc/self"), "VmRSS"), time.perf_counter()
    loaded = loader(sys.argv[2])
    seconds, held = time.perf_counter() - start, sum(each.nbytes for each in loaded) / 2**20
    print(seconds, memory(Path("/proc/self")) - before - held)
