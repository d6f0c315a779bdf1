"""The functions of `safetensors.paddle`."""

import paddle

from . import _frameworks
from ._open import safe_open
from ._serialize import Metadata, serialize, serialize_file
from ._sources import AnySource, StrPath, from_bytes

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensors: dict[str, paddle.Tensor], metadata: Metadata = None) -> bytes:
    return serialize(tensors, metadata)


def save_file(
    tensors: dict[str, paddle.Tensor], filename: StrPath, metadata: Metadata = None
) -> None:
    serialize_file(tensors, filename, metadata)


def load(data: bytes, device: str = "cpu") -> dict[str, paddle.Tensor]:
    return _frameworks.get("paddle", device).load_all(from_bytes(data))


def load_file(
    filename: AnySource, device: object = "cpu", *, backend: str = "mmap"
) -> dict[str, paddle.Tensor]:
    return safe_open(filename, "paddle", device, backend=backend).get_tensors()
