"""Timing ways to write one output, each from the same start, and noting their peak memory."""

import shutil
import sys
from pathlib import Path

from . import harness
from .harness import BINARY, run

#: It ends a script that has set `start`, and has written the file `sys.argv[2]`.
REPORT = """
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


class Writers:
    def __init__(self, scratch: Path, size: int) -> None:
        self.out, self.size = scratch / "out.safetensors", size
        self.peaks = {"safetfs": 0.0, "the script": 0.0}

    def afresh(self) -> None:
        if self.out.is_dir():
            shutil.rmtree(self.out)
        self.out.unlink(missing_ok=True)
        run("sync", "-f", self.out.parent)
        # Less than this does not reliably cover the pages that a job gets next.
        harness.recycle_memory(max(2 * self.size, 3 << 30))

    def copy(self, file: Path) -> float:
        self.afresh()
        return run("cp", "--reflink=never", file, self.out) + run("sync", self.out)

    def script(self, text: str, source: Path, *words: str, python: str = sys.executable) -> float:
        self.afresh()
        said = harness.output(python, "-c", text + REPORT, source, self.out, *words)
        seconds, peak = said.split()[-2:]
        self.peaks["the script"] = max(self.peaks["the script"], int(peak) / 1024)
        return float(seconds)

    def convert(self, source: Path, *edits: str) -> float:
        self.afresh()
        peak = self.out.with_name("peak")
        measured = ["/usr/bin/time", "-f", "%M", "-o", peak]
        seconds = run(*measured, BINARY, "convert", source, self.out, *edits)
        self.peaks["safetfs"] = max(self.peaks["safetfs"], int(peak.read_text()) / 1024)
        return seconds

    def take_peak(self, name: str) -> float:
        peak, self.peaks[name] = self.peaks[name], 0.0
        return peak

    def print_peaks(self) -> None:
        peaks = ", ".join(f"{name} {peak:.0f} MiB" for name, peak in self.peaks.items())
        print(f"\nPeak memory: {peaks}")
        self.peaks = dict.fromkeys(self.peaks, 0.0)
