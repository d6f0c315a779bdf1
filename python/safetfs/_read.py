"""`read`."""

from . import _devices, _native
from ._errors import SafetensorError
from ._native import Lazy, Tensor
from ._sources import StrPath


def read(path: StrPath, device: object = "cpu", pinned: bool = False) -> Tensor:
    """Reads a tensor or slice path, such as `MNT/slices/w/0:4`, for any DLPack consumer.

    Args:
        device: "cpu", "cuda:N", a CUDA index or "mps".
        pinned: leave it in page-locked host memory, from which copies to CUDA are fastest.
            It is allocated through `device`, or through cuda:0 if that is "cpu".
    """
    place, tensors = _devices.parse(device), [Lazy.open(path)]
    if place.kind not in ("cpu", "cuda", "mps"):
        raise SafetensorError(f"read() cannot reach {place}: read on the CPU and move the result")
    if place == _devices.CPU and not pinned:
        return _native.read(tensors)[0]
    gpu = _devices.parse("cuda") if place == _devices.CPU else place
    return _devices.exporter(gpu).read(tensors, pinned)[0]
