"""Input past each limit is refused at once, with 1 GB of address space."""

import struct
import subprocess
import time
from pathlib import Path

from benchmarks.harness import BINARY, heading, row

NEARLY_ALL = 99_000_000


def framed(header: bytes) -> bytes:
    return struct.pack("<Q", len(header)) + header


def main(scratch: Path, quick: bool) -> None:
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
        command = ["prlimit", "--as=1000000000", str(BINARY), "check", file.name]
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
        row(label, f"{seconds:.2f} s")
        assert quick or seconds < 1
