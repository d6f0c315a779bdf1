"""Reading through a mount, beside the bare file and bindfs."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from . import harness
from .harness import TENSOR, evict, heading, mounted, race, ratios, run

Reader = Callable[[Path], float]


def dd(block: str, path: Path) -> float:
    return run("dd", f"if={path}", "of=/dev/null", f"bs={block}")


READERS: dict[str, Reader] = {
    "cat": partial(run, "cat"),
    "dd 4k": partial(dd, "4k"),
    "dd 1M": partial(dd, "1M"),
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
                ratios(f"{label}, {state}", race(jobs))

        heading("Slices of it, first read, by `dd bs=1M`", "Slice", "all, bare", *list(paths)[2:])
        for index in (":,:512", ":,:128", ":,::2", "::-1"):
            pairs = [(root / "slices" / TENSOR / index, source) for root in (cached, direct)]
            jobs = {
                str(pair[0]): partial(timed, READERS["dd 1M"], "first", *pair)
                for pair in [(bare, bare), *pairs]
            }
            ratios(f"`{index}`", race(jobs))

        run("sh", "-c", f"cat {cached}/tensors/* {cached}/slices/*/::-1 || true")
        print(f"\nDaemon's peak after reading everything: {peak(cached):.0f} MiB")


def peak(point: Path) -> float:
    return harness.memory(harness.daemon(point))


def listing(scratch: Path) -> None:
    names = {f"model.layers.{number}.mlp.weight": [16] for number in range(100_000)}
    source = harness.sparse_checkpoint(scratch / "many", names)
    with mounted(source, scratch / "mnt") as root:
        shutil.copytree(root / "tensors", scratch / "copy", copy_function=shutil.copyfile)
        run("cat", root / "index.json")
        most = peak(root)
    (scratch / "copy").chmod(0o700)

    def through_mount(passes: int) -> float:
        with mounted(source, scratch / "mnt") as root:
            return [run("ls", "-l", root / "tensors") for _ in range(passes)][-1]

    on_disk = partial(run, "ls", "-l", scratch / "copy")
    heading("`ls -l` of 100,000 tensors and their sidecars", "Listing", "disk, cached", "safetfs")
    for label, passes in (("first", 1), ("repeated", 2)):
        ratios(label, race({"disk": on_disk, "safetfs": partial(through_mount, passes)}))
    print(f"\nDaemon's peak with 100,000 tensors, all read: {most:.0f} MiB")


def mounting(scratch: Path) -> None:
    trace = scratch / "trace"
    source = harness.model().resolve()
    command = [harness.BINARY, "mount", source, scratch / "mnt"]
    run("strace", "-o", trace, "-P", source, "-e", "trace=read,pread64,mmap", *command)
    run(harness.BINARY, "unmount", scratch / "mnt")
    calls = [line for line in trace.read_text().splitlines() if " = " in line]
    total = sum(int(line.rsplit(" = ")[-1]) for line in calls)
    with open(source, "rb") as file:
        header = 8 + int.from_bytes(file.read(8), "little")
    print(f"\nMounting reads {total:,} bytes; the header has {header:,}")


def main(scratch: Path) -> None:
    tensor_reads(scratch)
    listing(scratch)
    mounting(scratch)
