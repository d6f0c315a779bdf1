"""Devices, as people spell them."""

import atexit
import functools
import os
import re
from typing import NamedTuple

from ._errors import SafetensorError
from ._native import Exporter


class Device(NamedTuple):
    kind: str
    number: int | None = None

    def __str__(self) -> str:
        return self.kind if self.number is None else f"{self.kind}:{self.number}"


CPU = Device("cpu")


def parse(device: object) -> Device:
    """A name with an optional index, a CUDA index, a `torch.device`, or None for the CPU."""
    if device is None:
        return CPU
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    match = re.fullmatch(r"(cpu|cuda|gpu|hpu|meta|mlu|mps|musa|npu|xla|xpu)(?::(\d+))?", text)
    if not match:
        raise SafetensorError(f"device {device} is invalid: give one such as cpu, cuda:0 or mps")
    kind, number = match.groups()
    if kind == "cpu":
        return CPU
    if kind in ("cuda", "gpu"):
        return Device("cuda", int(number or 0))
    return Device(kind, None if number is None else int(number))


@functools.cache
def _exporter(device: str, limit: str | None, process: int) -> Exporter:
    return Exporter(device, limit)


# While the driver is still there to take its memory back.
atexit.register(_exporter.cache_clear)


def exporter(device: Device) -> Exporter:
    """One for each device and process, so that pinned memory is bounded and is pinned once."""
    return _exporter(str(device), os.environ.get("SAFETFS_HOST_MEMORY") or None, os.getpid())
