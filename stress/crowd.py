"""32 readers beside a writer and repeated commits: no wrong byte, no hang, and no leak."""

import io
import json
import mmap
import multiprocessing
import os
import random
import time
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from benchmarks.harness import BINARY, daemon, evict, memory, mounted, run

READERS = 32
ARRAYS = {
    f"t{n}": np.random.default_rng(n).normal(size=(300, 1000 + n)).astype("f4") for n in range(8)
}


def request(generator: random.Random) -> tuple[str, bytes | NDArray[np.float32]]:
    """A path, and what NumPy says it holds."""
    name, (low, step) = (
        generator.choice(list(ARRAYS)),
        (generator.randrange(300), generator.choice([1, 2, -3])),
    )
    array = ARRAYS[name]
    part, folder = array[low:, ::step], f"slices/{name}/{low}:,::{step}"
    match generator.randrange(7):
        case 0:
            return f"{generator.choice(['tensors', 'staging'])}/{name}", array.tobytes()
        case 1 | 2:
            return folder, part.tobytes()
        case 3:
            return f"as/bf16/{folder}", part.astype(ml_dtypes.bfloat16).tobytes()
        case 4:
            return f"{folder}.npy", part
        case 5:
            return f"slices/{name}/{low},::{step}.txt", part[0]
        case _:
            return f"{folder}.stats.json", part


def read(root: Path, seed: int, deadline: float) -> int:
    generator, count = random.Random(seed), 0
    while time.monotonic() < deadline:
        path, expected = request(generator)
        if generator.random() < 0.5:
            evict(root / path)
        with open(root / path, "rb") as file:
            if generator.random() < 0.5:
                data = file.read()
            else:
                with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as mapped:
                    data = mapped[:]
        if isinstance(expected, bytes):
            assert zlib.crc32(data) == zlib.crc32(expected), path
        elif path.endswith(".json"):
            assert (json.loads(data)["max"], json.loads(data)["count"]) == (
                expected.max(),
                expected.size,
            ), path
        else:
            parse = np.load if path.endswith(".npy") else np.loadtxt
            assert np.array_equal(parse(io.BytesIO(data)).astype("f4"), expected), path
        count += 1
    return count


def main(scratch: Path, quick: bool) -> None:
    seconds, source = 10 if quick else 600, scratch / "m.safetensors"
    edited = np.zeros(1_000_000, "u1")
    source.write_bytes(save({**ARRAYS, "edited0": edited}))
    generator, commits, sizes = random.Random(0), 0, []
    with mounted(source, scratch / "mnt", "--output", source) as root:
        process, deadline = daemon(root), time.monotonic() + seconds
        run(BINARY, "status", root)
        descriptors = len(os.listdir(process / "fd"))
        with multiprocessing.get_context("fork").Pool(READERS) as pool:
            reading = pool.starmap_async(
                read, [(root, seed, deadline) for seed in range(READERS)], 1
            )
            while time.monotonic() < deadline and not reading.ready():
                path, offset = root / f"staging/edited{commits % 2}", generator.randrange(900_000)
                edited[offset:][:100_000] = commits % 256
                with open(path, "r+b") as file:
                    os.pwrite(file.fileno(), edited[offset:][:100_000].tobytes(), offset)
                commits += 1
                path.rename(path.with_name(f"edited{commits % 2}"))
                run("timeout", "120", BINARY, "commit", root)
                found = load_file(source)
                assert all(
                    np.array_equal(found[n], a)
                    for n, a in {**ARRAYS, f"edited{commits % 2}": edited}.items()
                )
                sizes.append(memory(process, "VmRSS"))
            reads = sum(reading.get(120))
        run(BINARY, "status", root)
        time.sleep(0.5)
        # The mounted source is still held, beside the latest commit of it.
        leaked = len(os.listdir(process / "fd")) - descriptors - 1
        halves = max(sizes[: len(sizes) // 2 + 1]), max(sizes[len(sizes) // 2 :])
    print(f"\n{READERS} readers for {seconds} s: {reads:,} files verified, {commits:,} commits")
    print(f"Daemon's most in each half: {halves[0]:.0f} and {halves[1]:.0f} MiB")
    print(f"Descriptors leaked: {leaked}")
    assert leaked <= 0
    assert quick or halves[1] < 1.25 * halves[0]
