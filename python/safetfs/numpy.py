"""The functions of `safetensors.numpy`."""

from typing import Any

from numpy.typing import NDArray

from . import _frameworks
from ._open import safe_open
from ._serialize import Metadata, serialize, serialize_file
from ._sources import AnySource, StrPath, from_bytes

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensor_dict: dict[str, NDArray[Any]], metadata: Metadata = None) -> bytes:
    return serialize(tensor_dict, metadata)


def save_file(
    tensor_dict: dict[str, NDArray[Any]], filename: StrPath, metadata: Metadata = None
) -> None:
    serialize_file(tensor_dict, filename, metadata)


def load(data: bytes) -> dict[str, NDArray[Any]]:
    return _frameworks.get("np").load_all(from_bytes(data))


def load_file(filename: AnySource, *, backend: str = "mmap") -> dict[str, NDArray[Any]]:
    return safe_open(filename, "np", backend=backend).get_tensors()
