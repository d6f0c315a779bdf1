"""With 1 GB of address space, input past each limit is refused at once, and the costliest input
within them is opened, or refused for a stated reason."""

import itertools
import os
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import BINARY, daemon, heading, memory, row, run, sparse_checkpoint

GB = 1_000_000_000
NEARLY_ALL = 99_000_000


def framed(header: bytes) -> bytes:
    return struct.pack("<Q", len(header)) + header


def limited(space: int, *words: object) -> subprocess.CompletedProcess[str]:
    command = list(map(str, ["prlimit", f"--as={space}", BINARY, *words]))
    return subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def past_the_limits(scratch: Path, quick: bool) -> None:
    entry = b'{"w":{"dtype":"U8","data_offsets":[0,0],"shape":'
    # The start of each file, its whole length if that is more, and the words of its refusal.
    cases = {
        "a header of 1 TB": (struct.pack("<Q", 10**12) + b"{", 10**12 + 8, "over the limit"),
        "an index of 1 TB": (b'{"weight_map": {"a": "', 10**12, "over the limit"),
        "49 million dimensions": (
            framed(entry + b"[" + b"0," * (NEARLY_ALL // 2) + b"0]}}"),
            0,
            "64 dim",
        ),
        "a header nested 99 million deep": (
            framed(entry + b'[0],"x":' + b"[" * NEARLY_ALL),
            0,
            "128 deep",
        ),
        "an index nested 99 million deep": (b'{"metadata": ' + b"[" * NEARLY_ALL, 0, "128 deep"),
    }
    heading("Limits, with 1 GB of address space", "Input", "refused in")
    for label, (start, length, words) in cases.items():
        with open(scratch / "input", "wb") as file:
            file.write(start)
            file.truncate(max(length, len(start)))
        began = time.perf_counter()
        done = limited(GB, "check", file.name)
        seconds = time.perf_counter() - began
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
        row(label, f"{seconds:.2f} s")
        assert quick or seconds < 1
    source = scratch / "input"
    save_file({"w": np.ones(1, "f4")}, source)
    for count in [3000, 30_000]:
        began = time.perf_counter()
        done = limited(GB, "ls", source, *["--cast=f64", "--cast=f32"] * (count // 2))
        seconds = time.perf_counter() - began
        assert (done.returncode, "more than 500 edits" in done.stderr) == (1, True), done.stderr
        row(f"{count:,} chained casts", f"{seconds:.2f} s")
        assert quick or seconds < 1


def shortest_names() -> Iterator[bytes]:
    letters = bytes(set(range(32, 127)) - set(b'"\\/.'))
    for length in itertools.count(1):
        yield from map(bytes, itertools.product(letters, repeat=length))


def members(form: bytes, size: int, most: int | None = None) -> bytes:
    """As many as fit in `size` bytes, each with another name in place of every `@`."""
    text = bytearray()
    for name in itertools.islice(shortest_names(), most):
        if len(text) > size:
            break
        text += name.join(form.split(b"@")) + b","
    return bytes(text[:-1])


def costliest(size: int) -> dict[str, tuple[Callable[[], bytes], str]]:
    """How to make each file of about `size` bytes, and the words of its refusal, if any."""

    def metadata(text: bytes) -> bytes:
        return framed(b'{"__metadata__":{%b}}' % text)

    def header(text: bytes) -> bytes:
        return framed(b"{%b}" % text)

    def index(text: bytes) -> bytes:
        return b'{"weight_map":{%b}}' % text

    def entry(dimensions: int = 1) -> bytes:
        return b'{"dtype":"u8","shape":[%b0],"data_offsets":[0,0]}' % (b"0," * (dimensions - 1))

    def huge(part: bytes) -> bytes:
        return b'"%b"' % (part * (size // len(part)))

    def utf16(text: bytes) -> bytes:
        return text.decode().encode("utf-16")

    # The most that are allowed, in proportion to the size.
    shards = 1_000_000 * size // NEARLY_ALL
    nest = b"[" * 100 + b"]" * 100
    # DEL is one byte in JSON, and six in a message.
    cases: dict[str, tuple[Callable[[], bytes], str]] = {
        "tiny metadata keys": (lambda: metadata(members(b'"@":""', size)), ""),
        "values that are not strings": (lambda: metadata(members(b'"@":0', size)), ""),
        "one key, repeated": (lambda: metadata(b'"":0,' * (size // 5) + b'"":0'), ""),
        "a value of escapes": (lambda: metadata(b'"k":[%b]' % huge(b"\\\\")), ""),
        "a value of controls": (lambda: metadata(b'"k":' + huge(b"\x7f" * 98 + b"\\n")), ""),
        "a key of controls": (lambda: metadata(huge(b"\x7f") + b':""'), ""),
        "a value of nested JSON": (
            lambda: metadata(b'"k":"[%b0]"' % ((nest + b",") * (size // 5000))),
            "",
        ),
        "the most tensors": (lambda: header(members(b'"@":' + entry(), size)), ""),
        "tensors as arrays": (
            lambda: header(members(b'"@":["U8",[0],[0,0]]', size)),
            "more than 100,000 tensors as arrays",
        ),
        "33 dimensions each": (lambda: header(members(b'"@":' + entry(33), size)), ""),
        "64 dimensions each": (lambda: header(members(b'"@":' + entry(64), size)), ""),
        "names that are cut": (
            lambda: header(members(b'"' + b"%" * 82 + b'@":' + entry(), size)),
            "",
        ),
        "a name of separators": (lambda: header(huge(b".") + b":" + entry()), ""),
        "a name of controls": (lambda: header(huge(b"\x7f") + b":" + entry()), ""),
        "a string for a tensor": (lambda: header(b'"w":' + huge(b"\x7f")), "invalid type"),
        "a string for a size": (
            lambda: header(b'"w":{"shape":[%b]}' % huge(b"\x7f")),
            "invalid type",
        ),
        "a fault after the last key": (
            lambda: metadata(members(b'"@":0', size) + b","),
            "trailing comma",
        ),
        "a fault in the last tensor": (
            lambda: header(members(b'"@":' + entry(), size) + b',"a":' + entry()),
            "duplicate",
        ),
        "an index of tiny names": (lambda: index(members(b'"@":"s"', size)), ""),
        "an index of missing shards": (
            lambda: index(members(b'"@":"@"', size, shards)),
            "is missing",
        ),
        "an index of one huge path": (lambda: index(b'"w":' + huge(b"\x7f")), "name too long"),
        "a UTF-16 index of tiny names": (lambda: utf16(index(members(b'"@":"s"', size // 2))), ""),
        "a UTF-16 index of one name": (
            lambda: utf16(index(b'"%b":"s"' % ("重".encode() * (size // 2)))),
            "",
        ),
    }
    if size == NEARLY_ALL:
        cases["an index of too many shards"] = (
            lambda: index(members(b'"@":"@"', size)),
            "more than 1,000,000 shards",
        )
    return cases


def within_the_limits(scratch: Path, quick: bool) -> None:
    # The quick form has a twentieth of the input and of the space, beside the program's own.
    size, space = (NEARLY_ALL // 20, GB // 20 + 45_000_000) if quick else (NEARLY_ALL, GB)
    source, point = scratch / "input", scratch / "mnt"
    sparse_checkpoint(scratch / "s", {"w": [1]})
    commands = [
        ["check"],
        ["info"],
        ["info", "--all"],
        ["info", "--json"],
        ["ls"],
        ["ls", "tensors", "--json"],
        ["cat", "metadata.json"],
    ]
    title = f"{size:,} bytes of JSON, with {space:,} of address space"
    heading(title, "Input", "outcome", "`check`", "slowest command", "daemon's peak")
    for label, (make, refusal) in costliest(size).items():
        source.write_bytes(make())
        times = []
        for name, *words in commands:
            began = time.perf_counter()
            done = limited(space, name, source, *words)
            times.append(time.perf_counter() - began)
            is_failure = refusal or (name == "check" and "warning" in done.stderr)
            said = f"{label}, {name} {words}: {done.stderr[:2000]}"
            assert (done.returncode, refusal in done.stderr) == (bool(is_failure), True), said
            assert len(done.stderr) < 30_000, said
        # A daemon's threads take the same room whatever the input.
        done = limited(GB, "mount", source, point)
        assert (done.returncode, refusal in done.stderr) == (bool(refusal), True), done.stderr
        peak = "" if refusal else f"{browse(point):.0f} MiB"
        row(label, refusal or "opened", f"{times[0]:.1f} s", f"{max(times):.1f} s", peak)


def browse(point: Path) -> float:
    """Uses a mount and unmounts it. Returns its daemon's peak."""
    try:
        for tree in (point, *(point / "as").iterdir()):
            run("ls", "-l", tree)
            run("cat", tree / "metadata.json")
        with os.scandir(point / "tensors") as entries:
            for entry in itertools.islice(entries, 3):
                run("cat", entry.path)
        return memory(daemon(point))
    finally:
        run(BINARY, "unmount", point)


def main(scratch: Path, quick: bool) -> None:
    past_the_limits(scratch, quick)
    within_the_limits(scratch, quick)
