"""Reading through a mount, beside the bare file and bindfs."""

import mmap
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from . import harness
from .harness import TENSOR, evict, heading, mounted, race, ratios, run

Reader = Callable[[Path], float]


def dd(block: str, path: Path) -> float:
    return run("dd", f"if={path}", "of=/dev/null", f"bs={block}")


def touch_mapping(path: Path) -> float:
    start = time.perf_counter()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped[:: mmap.PAGESIZE]
    return time.perf_counter() - start


READERS: dict[str, Reader] = {
    **{f"dd {block}": partial(dd, block) for block in ("4k", "1M")},
    "mmap": touch_mapping,
}


def timed(reader: Reader, state: str, path: Path, backing: Path) -> float:
    """First: only the backing file is cached. Repeated: `path` was just read. Cold: nothing is."""
    if state == "cold":
        evict(backing)
    else:
        run("cat", backing)
    if state == "repeated":
        reader(path)
    elif path != backing:
        evict(path)
    return reader(path)


def tensor_reads(scratch: Path) -> None:
    with ExitStack() as stack:
        # `cat` cannot skip, so the peers read a copy of just the tensor's bytes. The source is a
        # fresh copy too, so that neither lies better on the disk.
        source = Path(shutil.copy(harness.model(), scratch))
        cached = stack.enter_context(mounted(source, scratch / "cached"))
        direct = stack.enter_context(mounted(source, scratch / "direct", "--direct-io"))
        plain, bound = scratch / "plain", scratch / "bound"
        plain.mkdir()
        bound.mkdir()
        bare = Path(shutil.copyfile(direct / "tensors" / TENSOR, plain / "tensor"))
        os.sync()
        run("bindfs", plain, bound)
        stack.callback(run, "fusermount3", "-u", bound)
        paths = {
            "bare file": (bare, bare),
            "bindfs": (bound / "tensor", bare),
            "safetfs": (cached / "tensors" / TENSOR, source),
            "--direct-io": (direct / "tensors" / TENSOR, source),
        }
        # Read back from the disk, both files are cached in the same way.
        evict(source)
        evict(bare)
        heading("A 206 MB tensor, as multiples of the bare file's time", "Read", *paths)
        for state in ("first", "repeated", "cold"):
            for label, reader in READERS.items():
                jobs = {name: partial(timed, reader, state, *pair) for name, pair in paths.items()}
                # A round trip for each small block takes seconds. One such row shows it.
                is_slow = label == "dd 4k" and state != "first"
                if is_slow:
                    del jobs["--direct-io"]
                ratios(f"{label}, {state}", race(jobs), *["not run"] * is_slow)

        heading("Slices of it, first read, by `dd bs=1M`", "Slice", "all, bare", *list(paths)[2:])
        for index in (":,:512", ":,:128", ":,::2", "::-1"):
            pairs = [(root / "slices" / TENSOR / index, source) for root in (cached, direct)]
            jobs = {
                str(pair[0]): partial(timed, READERS["dd 1M"], "first", *pair)
                for pair in [(bare, bare), *pairs]
            }
            ratios(f"`{index}`", race(jobs))

        run("sh", "-c", f"cat {cached}/tensors/* {cached}/slices/*/::-1 || true")
        peak = harness.memory(harness.daemon(cached))
        print(f"\nDaemon's peak after reading everything: {peak:.0f} MiB")


def whole_files(scratch: Path) -> None:
    source = harness.model()
    with (
        mounted(source, scratch / "a") as a,
        mounted(source, scratch / "b", "-o", "no_passthrough") as b,
    ):
        files = {
            "bare file": source,
            "safetfs": a / "model" / source.name,
            "no passthrough": b / "model" / source.name,
        }
        heading("model/ of the untouched 1.6 GB file", "Read", *files)
        ratios(
            "dd 1M, first",
            race(
                {
                    name: partial(timed, READERS["dd 1M"], "first", path, source)
                    for name, path in files.items()
                }
            ),
        )


def mounting(scratch: Path) -> None:
    trace = scratch / "trace"
    source = harness.model().resolve()
    tracer = ["strace", "-f", "-o", trace, "-P", source, "-e", "trace=read,pread64,mmap"]
    command = [harness.BINARY, "mount", "-f", source, scratch / "mnt"]
    words = list(map(str, [*tracer, *command]))
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as daemon:
        assert daemon.stderr
        assert any(" INFO mounted " in line for line in daemon.stderr)
        run(harness.BINARY, "unmount", scratch / "mnt")
    calls = [line for line in trace.read_text().splitlines() if " = " in line]
    total = sum(int(line.rsplit(" = ")[-1]) for line in calls)
    with open(source, "rb") as file:
        header = 8 + int.from_bytes(file.read(8), "little")
    print(f"\nMounting reads {total:,} bytes; the header has {header:,}")


def main(scratch: Path) -> None:
    tensor_reads(scratch)
    whole_files(scratch)
    mounting(scratch)
