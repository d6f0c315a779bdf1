"""The functions of `safetensors.tensorflow`."""

import tensorflow as tf

from . import _frameworks
from ._open import safe_open
from ._serialize import Metadata, serialize, serialize_file
from ._sources import AnySource, StrPath, from_bytes

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensors: dict[str, tf.Tensor], metadata: Metadata = None) -> bytes:
    return serialize(tensors, metadata)


def save_file(tensors: dict[str, tf.Tensor], filename: StrPath, metadata: Metadata = None) -> None:
    serialize_file(tensors, filename, metadata)


def load(data: bytes) -> dict[str, tf.Tensor]:
    return _frameworks.get("tf").load_all(from_bytes(data))


def load_file(filename: AnySource, *, backend: str = "mmap") -> dict[str, tf.Tensor]:
    return safe_open(filename, "tf", backend=backend).get_tensors()
