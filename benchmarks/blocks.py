"""Encoding and decoding each of GGUF's block types, beside ggml."""

import ctypes
import os
import time
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from .harness import BINARY, heading, race, ratios, run
from .llama_cpp import LLAMA, WIDTH, llama

GGML = LLAMA / "lib/libggml-base.so"
#: Each block type, and a mix that gives it to `ffn_up`.
ENCODED = {name: name for name in ["Q8_0", "Q6_K", "Q5_0", "Q4_0", "IQ4_XS", "IQ4_NL", "Q2_K"]}
ENCODED |= {name: f"{name}_S" for name in ["Q5_K", "Q4_K", "Q3_K"]}
DECODED = ["Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
#: The values that are decoded at a time, by `cat` and by ggml: 1 MiB of F32.
CHUNK = 1 << 18


def encode_with_ggml(library: ctypes.CDLL, name: str, file: Path, start: int, rows: int) -> float:
    """Reads, widens and encodes 64 rows at a time, which stay in the core's cache."""
    stored, values, blocks = (np.empty((64, WIDTH), kind) for kind in ("u2", "f4", "u2"))
    source, widened, out = (ctypes.c_void_p(it.ctypes.data) for it in (stored, values, blocks))
    kind, sizes = int(gguf.GGMLQuantizationType[name]), [ctypes.c_int64(n) for n in (0, 64, WIDTH)]
    began = time.perf_counter()
    with open(file, "rb", buffering=0) as reader:
        reader.seek(start)
        for _ in range(rows // 64):
            reader.readinto(stored.data)
            library.ggml_bf16_to_fp32_row(source, widened, ctypes.c_int64(values.size))
            library.ggml_quantize_chunk(kind, widened, out, *sizes, None)
    return time.perf_counter() - began


def encoders(scratch: Path) -> None:
    file, name, rows = scratch / "wide.gguf", "blk.0.ffn_up.weight", 32768
    run(BINARY, "convert", llama(scratch / "wide", 1, rows), file)
    run(BINARY, "convert", file, file, "--unset-metadata", "tokenizer.*")
    (start,) = [it.data_offset for it in gguf.GGUFReader(file).tensors if it.name == name]
    library = ctypes.CDLL(str(GGML))
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    heading("Encoding 34M values on one core", "Type", "ggml", "`cat`")
    for kind, mix in ENCODED.items():
        ours = partial(run, *one_core, BINARY, "cat", file, f"tensors/{name}", "--quantize", mix)
        theirs = partial(encode_with_ggml, library, kind, file, start, rows)
        ratios(kind, race({"ggml": theirs, "ours": ours}))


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


def decode_with_ggml(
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


def decoders(scratch: Path) -> None:
    library, path = ctypes.CDLL(str(GGML)), scratch / "m.gguf"
    values = 400 << 20
    columns = ["ggml, reading the file", "ggml alone", "`cat`, one thread", "`check --values`"]
    heading("Decoding 1.7 GB of F32", "Type", *columns, "`cat`, GB/s")
    for name in DECODED:
        place = quantized(library, name, path, values)
        jobs = [
            partial(decode_with_ggml, library, name, path, place, is_read)
            for is_read in [True, False]
        ]
        jobs += [partial(run, BINARY, "cat", path, "as/f32/tensors/w")]
        jobs += [partial(run, BINARY, "check", "--values", path)]
        times = race(dict(zip(columns, jobs, strict=True)))
        ratios(name, times, f"{4 * values / times[columns[2]] / 1e9:.1f}")


def main(scratch: Path) -> None:
    encoders(scratch)
    decoders(scratch)
