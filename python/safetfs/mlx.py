"""The functions of `safetensors.mlx`."""

import mlx.core as mx

from . import _frameworks
from ._open import safe_open
from ._serialize import Metadata, serialize, serialize_file
from ._sources import AnySource, StrPath, from_bytes

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensors: dict[str, mx.array], metadata: Metadata = None) -> bytes:
    return serialize(tensors, metadata)


def save_file(tensors: dict[str, mx.array], filename: StrPath, metadata: Metadata = None) -> None:
    serialize_file(tensors, filename, metadata)


def load(data: bytes) -> dict[str, mx.array]:
    return _frameworks.get("mlx").load_all(from_bytes(data))


def load_file(filename: AnySource, *, backend: str = "mmap") -> dict[str, mx.array]:
    return safe_open(filename, "mlx", backend=backend).get_tensors()
