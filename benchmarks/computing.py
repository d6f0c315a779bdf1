"""Timing an edit that computes values, beside a peer that must arrive at the same ones."""

import json
import os
import shutil
import struct
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from safetensors import safe_open

from . import harness
from .converting import Writers

WEIGHTS = "model.safetensors"
PYCACHE = harness.ROOT / "target/pycache"
#: It ends a script that has defined `job(out)`. Each line of input names a folder to write.
#: What the job returns is freed after the clock stops.
SERVE = f"""
import gc, os, sys, time
from pathlib import Path
with open(int(sys.argv[1]), "w", buffering=1) as replies:
    print("ready", file=replies)
    for line in sys.stdin:
        out = Path(line.rstrip())
        Path("/proc/self/clear_refs").write_text("5")
        start = time.perf_counter()
        held = job(out)
        with open(out / {WEIGHTS!r}) as file:
            os.fsync(file.fileno())
        seconds = time.perf_counter() - start
        peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        del held
        gc.collect()
        print(seconds, peak, file=replies)
"""
COLUMNS = ["`cp` and `sync` of the output", "the peer", "`convert`", "`convert` over the peer"]
COLUMNS += ["Equal values", "The peer's peak", "`convert`'s", "at ten times the size"]

#: Writes a folder, and gives the seconds and the most MiB that it took.
Peer = Callable[[Path], tuple[float, float]]


@contextmanager
def peer(python: Path | str, script: str, folder: Path, *words: object) -> Iterator[Peer]:
    """One process for every round, so that imports and whatever `script` prepares are not timed.

    Its arguments, from `sys.argv[2]` on, are `folder` and `words`.
    """
    log, (reading, writing) = folder / "peer.log", os.pipe()
    command = list(map(str, [python, "-c", script + SERVE, writing, folder, *words]))
    # uv compiles no bytecode, and without any the peer's imports take several times as long.
    cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(PYCACHE)}
    with (
        open(log, "w") as said,
        open(reading) as replies,
        subprocess.Popen(
            command,
            bufsize=0,
            cwd=harness.ROOT,
            env=os.environ | cached,
            stdin=subprocess.PIPE,
            stdout=said,
            stderr=said,
            pass_fds=[writing],
        ) as process,
    ):
        os.close(writing)

        def reply() -> list[str]:
            if not (line := replies.readline()):
                process.wait()
                raise SystemExit(f"the peer failed:\n{log.read_text()}")
            return line.split()

        def write(out: Path) -> tuple[float, float]:
            assert process.stdin
            process.stdin.write(f"{out}\n".encode())
            seconds, peak = reply()
            return float(seconds), int(peak) / 1024

        reply()
        yield write


def repeat(
    source: Path, out: Path, count: int, rename: Callable[[str, int], str], is_sparse: bool = False
) -> Path:
    """A folder with the JSON files of `source`, and `count` copies of each of its tensors.

    If it is sparse, they are all zero and take no room on disk.
    """
    out.mkdir()
    for config in source.glob("*.json"):
        shutil.copy(config, out)
    [path] = source.glob("*.safetensors")
    with open(path, "rb") as old, open(out / path.name, "wb") as new:
        entries = json.loads(old.read(*struct.unpack("<Q", old.read(8))))
        header = {"__metadata__": entries.pop("__metadata__", None) or {}}
        size = path.stat().st_size - old.tell()
        for copy in range(count):
            for name, entry in entries.items():
                offsets = [copy * size + offset for offset in entry["data_offsets"]]
                header[rename(name, copy)] = entry | {"data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        new.write(struct.pack("<Q", len(text)) + text)
        if is_sparse:
            new.truncate(new.tell() + count * size)
        else:
            new.writelines([old.read()] * count)
    return out


def share_equal(ours: Path, theirs: Path, tolerance: float) -> float:
    """Of the values. None may be off by more than `tolerance` times the largest in its tensor."""
    equal = count = 0
    with safe_open(ours, "pt") as first, safe_open(theirs, "pt") as second:
        if strays := set(first.keys()) ^ set(second.keys()):
            raise SystemExit(f"only one of the outputs has {sorted(strays)[:5]}")
        for name in first.keys():  # noqa: SIM118
            a, b = first.get_tensor(name), second.get_tensor(name)
            is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
            if not (is_alike and (a - b).abs().max() <= tolerance * b.abs().max()):
                raise SystemExit(f"{name} is not what the peer made")
            equal, count = equal + int((a == b).count_nonzero()), count + a.numel()
    return equal / count


def contest(folder: Path, job: Sequence[Path | str], other: Peer, tolerance: float) -> list[str]:
    """All but the last of `COLUMNS`. `job` is the source and the edits."""
    ours, theirs, peaks = folder / "ours.safetensors", folder / "theirs", []
    writers = Writers(folder, 0)
    convert = partial(writers.convert, Path(job[0]), *map(str, job[1:]))
    convert()
    writers.size = writers.out.rename(ours).stat().st_size

    def by_peer() -> float:
        shutil.rmtree(theirs, ignore_errors=True)
        writers.afresh()
        seconds, peak = other(theirs)
        peaks.append(peak)
        return seconds

    jobs: list[Callable[[], float]] = [partial(writers.copy, ours), by_peer, convert]
    copying, peers, own = harness.race(dict(zip(COLUMNS, jobs, strict=False))).values()
    share = share_equal(ours, theirs / WEIGHTS, tolerance)
    shutil.rmtree(theirs)
    ours.unlink()
    writers.out.unlink(missing_ok=True)
    cells = [harness.duration(copying), f"{peers / copying:.2f}x", f"{own / copying:.2f}x"]
    cells += [f"{own / peers:.2f}x", "all" if share == 1 else f"{min(share, 0.999):.1%}"]
    return [*cells, f"{max(peaks):.0f} MiB", f"{writers.peaks['safetfs']:.0f} MiB"]


def peak_of(folder: Path, job: Sequence[Path | str]) -> str:
    """The last of `COLUMNS`, from one run."""
    writers = Writers(folder, 0)
    writers.convert(Path(job[0]), *map(str, job[1:]))
    writers.out.unlink()
    return f"{writers.peaks['safetfs']:.0f} MiB"
