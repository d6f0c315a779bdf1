"""Programs that know nothing of safetfs, reading `model/` for the first time."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import harness
from .harness import BINARY, heading, mounted, race, ratios, run
from .loading import Ask, sharded_bart, worker

#: Reads a model's folder, and gives its time.
Reader = Callable[[Path], float]
#: The read-ahead of a mount that root did not make.
USUAL_READ_AHEAD_KB = 128


def load(ask: Ask, folder: Path) -> float:
    return float(ask(f"transformers {folder}"))


def get_ready(source: Path) -> None:
    run("cat", *source.glob("*.safetensors"))
    harness.recycle_memory(4 << 30)


def merged_shards(read: Reader, shards: Path, point: Path) -> None:
    def bare() -> float:
        get_ready(shards)
        return read(shards)

    def bindfs() -> float:
        get_ready(shards)
        run("bindfs", shards, point)
        try:
            return read(point)
        finally:
            run("fusermount3", "-u", point)

    def ours(read_ahead_kb: int | None) -> float:
        get_ready(shards)
        with mounted(shards, point):
            device = point.stat().st_dev
            setting = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")
            if read_ahead_kb and os.access(setting, os.W_OK):
                setting.write_text(str(read_ahead_kb))
            return read(point / "model")

    jobs: dict[str, Callable[[], float]] = {
        "The shards": bare,
        "bindfs": bindfs,
        "`model/`": partial(ours, None),
        "With a user's read-ahead": partial(ours, USUAL_READ_AHEAD_KB),
    }
    heading("`from_pretrained` of five shards, then a sum of every weight", "Read", *jobs)
    ratios("First", race(jobs))


def computed(loader: Reader, shards: Path, point: Path, memory: Path) -> None:
    quantized = shards.with_name("quantized")
    run(BINARY, "convert", shards, quantized, "--quantize", "fp8-dynamic")

    def copy(folder: Path) -> float:
        seconds = run("cp", "-r", folder, memory / "copy")
        shutil.rmtree(memory / "copy")
        return seconds

    def in_two_steps(read: Reader, source: Path, edits: list[object]) -> float:
        get_ready(source)
        seconds = run(BINARY, "convert", source, memory / "out", *edits) + read(memory / "out")
        shutil.rmtree(memory / "out")
        return seconds

    def through_mount(read: Reader, source: Path, edits: list[object]) -> float:
        get_ready(source)
        with mounted(source, point, *edits):
            return read(point / "model")

    cases: list[tuple[str, Path, list[object]]] = [
        ("Cast", shards, ["--cast", "bf16"]),
        ("Dequantized", quantized, ["--dequantize", "f32"]),
        ("Blended", shards, ["--blend", harness.model()]),
    ]
    heading("A computed `model/`", "Job", "`convert` to tmpfs, and the read there", "The mount")
    for label, source, edits in cases:
        for name, read in [("`cp`", copy), ("`from_pretrained`", loader)]:
            jobs = [partial(way, read, source, edits) for way in (in_two_steps, through_mount)]
            ratios(f"{label}, {name}", race(dict(zip("ab", jobs, strict=True))))


def main(scratch: Path) -> None:
    shards, point = sharded_bart(scratch / "bart"), scratch / "mnt"
    point.mkdir()
    with worker("load_pretrained") as ask, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        merged_shards(partial(load, ask), shards, point)
        computed(partial(load, ask), shards, point, Path(memory))
