"""32 readers beside a writer and repeated commits: no wrong byte, no hang, and no leak.

They share two mounts. One is changed in place. The other has the same values, made by edits of a
remote source whose server sometimes fails.
"""

import errno
import io
import json
import mmap
import multiprocessing
import os
import random
import time
import zlib
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save
from support.servers.isolation import isolated
from support.servers.web import Reply, Web

from benchmarks.harness import BINARY, daemon, evict, memory, mounted, run

READERS = 32
#: What a daemon may hold at the end and not at the start: the latest commit, and the last preview.
HELD = 4
# In steps of 1/1024, so that the edits below are exact.
ARRAYS = {
    f"t{n}": (np.random.default_rng(n).normal(0, 1024, (300, 1000 + n)).round() / 1024 + 0).astype(
        "f4"
    )
    for n in range(8)
}
#: The tensor that the writer changes. It ends with a checksum of the rest.
EDITED = np.frombuffer(bytes(999_996) + zlib.crc32(bytes(999_996)).to_bytes(4), "u1")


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
            return (
                f"{generator.choice(['tensors', 'staging'])}/{name}",
                array.tobytes(),
            )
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


def check_whole(checkpoint: bytes) -> NDArray[np.uint8]:
    """Gives the edited tensor, which has to be as the writer left it at some time."""
    found = load(checkpoint)
    assert all(np.array_equal(found.pop(name), array) for name, array in ARRAYS.items())
    [edited] = found.values()
    assert zlib.crc32(edited[:-4].tobytes()).to_bytes(4) == edited[-4:].tobytes()
    return np.asarray(edited)


def read_previews(root: Path, deadline: float) -> int:
    count = 0
    while time.monotonic() < deadline:
        try:
            file = open(root / "preview/model/model.safetensors", "rb")  # noqa: SIM115
        except OSError as error:
            # There is none while the writer has a file open, and a new one after each change.
            if error.errno in (errno.ENOENT, errno.ESTALE):
                continue
            raise
        with file:
            check_whole(file.read())
        count += 1
    return count


def read(roots: list[Path], seed: int, deadline: float) -> int:
    generator, count = random.Random(seed), 0
    while time.monotonic() < deadline:
        root, count = generator.choice(roots), count + 1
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
    return count


def serve(web: Web) -> list[object]:
    """Gives the source and the edits that make `ARRAYS`."""
    files: dict[str, dict[str, NDArray[np.generic]]] = {
        "model": {"edited0": EDITED},
        "other": {},
        "lora": {},
    }
    for name, array in ARRAYS.items():
        files["model"][f"{name}.weight"] = (array - 1) / 4
        files["other"][f"{name}.weight"] = (array - 1) / 2
        files["lora"][f"{name}.lora_A.weight"] = np.ones((1, array.shape[1]), "f4")
        files["lora"][f"{name}.lora_B.weight"] = np.ones((array.shape[0], 1), "f4")
    web.folder.mkdir()
    for name, tensors in files.items():
        (web.folder / f"{name}.safetensors").write_bytes(save(tensors))
    faults = random.Random(1)
    web.tamper = lambda _request, reply: Reply(503) if faults.random() < 0.01 else reply
    base, other, lora = (f"{web.url}/{name}.safetensors" for name in files)
    return [base, "--blend", other, "--weight", 3, "--lora", lora, "--rename", r"\.weight", ""]


def edit_and_commit(root: Path, out: Path, edited: NDArray[np.uint8], number: int) -> None:
    path = root / f"staging/edited{number % 2}"
    offset = random.Random(number).randrange(800_000)
    edited[offset:][:100_000] = number % 256
    edited[-4:] = list(zlib.crc32(edited[:-4].tobytes()).to_bytes(4))
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), edited[offset:][:100_000].tobytes(), offset)
        os.pwrite(file.fileno(), edited[-4:].tobytes(), len(edited) - 4)
    path.rename(path.with_name(f"edited{(number + 1) % 2}"))
    run("timeout", "120", BINARY, "commit", root)
    assert np.array_equal(check_whole(out.read_bytes()), edited)


def count_descriptors(root: Path) -> int:
    """Connections come and go, so they are not counted."""
    run(BINARY, "status", root)
    time.sleep(0.5)
    links = [os.path.realpath(link) for link in (daemon(root) / "fd").iterdir()]
    return sum("socket:" not in link and "/cache/" not in link for link in links)


def main(scratch: Path, quick: bool) -> None:
    seconds, local, out = (
        10 if quick else 600,
        scratch / "model.safetensors",
        scratch / "o.safetensors",
    )
    local.write_bytes(save({**ARRAYS, "edited0": EDITED}))
    with ExitStack() as stack:
        # Forked before the server has any thread.
        pool = stack.enter_context(multiprocessing.get_context("fork").Pool(READERS + 2))
        stack.enter_context(patch.dict(os.environ, isolated(scratch), clear=True))
        web = stack.enter_context(Web(scratch / "served"))
        remote, *edits = serve(web)
        options = [*edits, "--cache-size", "16MB", "--output", out]
        outputs = {
            stack.enter_context(mounted(local, scratch / "local", "--output", local)): local,
            stack.enter_context(mounted(str(remote), scratch / "remote", *options)): out,
        }
        edited = {root: EDITED.copy() for root in outputs}
        descriptors = {root: count_descriptors(root) for root in outputs}
        daemons, sizes, requests = [daemon(root) for root in outputs], list[list[float]](), 0
        deadline = time.monotonic() + seconds
        jobs = [(list(outputs), seed, deadline) for seed in range(READERS)]
        reading = pool.starmap_async(read, jobs, 1)
        previewing = pool.starmap_async(read_previews, [(root, deadline) for root in outputs], 1)
        while time.monotonic() < deadline and not reading.ready():
            for root, output in outputs.items():
                edit_and_commit(root, output, edited[root], len(sizes))
            sizes.append([memory(process, "VmRSS") for process in daemons])
            requests += len(web.take())
        reads, previews = sum(reading.get(120)), previewing.get(120)
        leaked = [count_descriptors(root) - before for root, before in descriptors.items()]
    middle = len(sizes) // 2
    first, second = np.max(sizes[: middle + 1], axis=0), np.max(sizes[middle:], axis=0)
    print(f"\n{READERS} readers for {seconds} s: {reads:,} files verified, {requests:,} requests")
    print(f"Commits of each mount: {len(sizes):,}; previews verified: {previews}")
    print(f"The daemons' most MiB in each half: {first.round()} and {second.round()}")
    print(f"Descriptors gained: {leaked}")
    assert max(leaked) <= HELD
    assert min(previews) > 0
    assert quick or all(second < 1.25 * first)
