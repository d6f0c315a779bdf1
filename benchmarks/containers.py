"""PyTorch and GGUF files as sources, beside torch and ggml."""

import ctypes
import os
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from support.servers.isolation import isolated
from support.servers.web import Web

from . import harness
from .converting import Writers
from .harness import BINARY, heading, race, ratios, row, run

SCRIPT = """
import os, sys, time, torch
from safetensors.torch import save_file
start = time.perf_counter()
save_file({n: t.contiguous() for n, t in torch.load(sys.argv[1]).items()}, sys.argv[2])
"""
TYPES = ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
#: The values that are decoded at a time, by `cat` and by ggml: 1 MiB of F32.
CHUNK = 1 << 18


def opening(scratch: Path, file: Path) -> None:
    with harness.mounted(file, scratch / "mnt") as point:
        read = int((harness.daemon(point) / "io").read_text().split()[1])
    with Web(file.parent) as web, patch.dict(os.environ, isolated(scratch), clear=True):
        run(BINARY, "info", f"{web.url}/{file.name}")
    fetched = sum(request.sent for request in web.requests)
    heading("Opening the .bin", "From", "Read", "Requests")
    row("A local file, by a mount's daemon", f"{read / 1000:.0f} kB", "")
    row("A web server", f"{fetched / 1000:.0f} kB", str(len(web.requests)))


def torch_files(scratch: Path) -> None:
    tensors, plain, transposed = (
        load_file(harness.model()),
        scratch / "m.bin",
        scratch / "transposed.bin",
    )
    torch.save({name: each.clone() for name, each in tensors.items()}, plain)
    by_columns = {name: each.t().contiguous().t() for name, each in tensors.items()}
    torch.save({name: each.clone() for name, each in by_columns.items()}, transposed)
    del tensors, by_columns
    opening(scratch, plain)
    writers = Writers(scratch, plain.stat().st_size)
    columns = ["`cp` and `sync`", "`torch.load` and `save_file`", "`convert`"]
    heading("1.6 GB from .bin to safetensors", "Its matrices are", *columns, "over the script")
    ours = []
    for label, source in [("contiguous", plain), ("all transposed", transposed)]:
        jobs = [partial(writers.copy, source), partial(writers.script, SCRIPT, source)]
        jobs += [partial(writers.convert, source)]
        times = race(dict(zip(columns, jobs, strict=True)))
        ratios(label, times, f"{times['`convert`'] / times[columns[1]]:.2f}x")
        ours.append(times["`convert`"])
    print(f"\nTransposed over contiguous: {ours[1] / ours[0]:.2f}x")
    writers.print_peaks()


def quantized(library: ctypes.CDLL, name: str, path: Path, values: int) -> tuple[int, int]:
    """Writes one tensor that ggml has quantized. Returns its offset, and the bytes of a chunk."""
    kind = gguf.GGMLQuantizationType[name]
    per_block, size = gguf.GGML_QUANT_SIZES[kind]
    sample = np.random.default_rng(0).normal(size=CHUNK).astype(np.float32)
    blocks = np.empty((64, CHUNK // 64 // per_block * size), np.uint8)
    places = [ctypes.c_void_p(each.ctypes.data) for each in [sample, blocks]]
    library.ggml_quantize_chunk(
        kind.value, *places, *map(ctypes.c_int64, [0, 64, CHUNK // 64]), None
    )
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("w", np.tile(blocks, (values // CHUNK, 1)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return gguf.GGUFReader(path).tensors[0].data_offset, blocks.nbytes


def with_ggml(
    library: ctypes.CDLL, name: str, path: Path, place: tuple[int, int], is_read: bool
) -> float:
    """Chunk by chunk into one buffer. Unless they are read, the blocks stay in a core's cache."""
    decode = getattr(library, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    (offset, size), out = place, np.empty(CHUNK, np.float32)
    blocks = np.fromfile(path, np.uint8, size, offset=offset)
    arguments = [blocks.ctypes, out.ctypes, ctypes.c_int64(CHUNK)]
    with open(path, "rb") as file:
        start = time.perf_counter()
        for at in range(offset, path.stat().st_size, size):
            if is_read:
                os.preadv(file.fileno(), [blocks.data], at)
            decode(*arguments)
        return time.perf_counter() - start


def gguf_files(scratch: Path) -> None:
    library_path, values = harness.ROOT / "target/llama/lib/libggml-base.so", 400 << 20
    if not library_path.exists():
        print("\nGGUF is not measured: ggml needs micromamba")
        return
    library, path = ctypes.CDLL(str(library_path)), scratch / "m.gguf"
    columns = ["ggml, reading the file", "ggml alone", "`cat`, one thread", "`check --values`"]
    heading("Decoding 1.7 GB of F32", "Type", *columns, "`cat`, GB/s")
    for name in TYPES:
        place = quantized(library, name, path, values)
        jobs = [
            partial(with_ggml, library, name, path, place, is_read) for is_read in [True, False]
        ]
        jobs += [partial(run, BINARY, "cat", path, "as/f32/tensors/w")]
        jobs += [partial(run, BINARY, "check", "--values", path)]
        times = race(dict(zip(columns, jobs, strict=True)))
        ratios(name, times, f"{4 * values / times[columns[2]] / 1e9:.1f}")


def main(scratch: Path) -> None:
    torch_files(scratch)
    gguf_files(scratch)
