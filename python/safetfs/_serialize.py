"""Writing checkpoints, and the raw interface that safetensors has beneath its frameworks."""

import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from . import _frameworks, _native
from ._errors import SafetensorError, saving_error
from ._native import Lazy
from ._sources import StrPath, from_bytes, size_text

Metadata = Mapping[str, str] | None


def _pairs(metadata: Metadata) -> list[tuple[str, str]] | None:
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata holds only strings, not {key!r}: {value!r}; try json.dumps")
    return None if metadata is None else list(metadata.items())


def _borrowed(tensors: Mapping[str, Any]) -> list[tuple[str, Lazy]]:
    return [
        (
            name,
            tensor._borrow()
            if isinstance(tensor, TensorSpec)
            else _frameworks.borrow(name, tensor),
        )
        for name, tensor in tensors.items()
    ]


class TensorSpec:
    """A tensor at a raw address, which the caller keeps valid while it is being serialized.

    For "float4_e2m1fn_x2", `shape` counts pairs, as torch does.
    """

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        self.dtype = _native.dtype_name(dtype.removesuffix("_x2"))
        self.shape = list(shape)
        if dtype.endswith("_x2") and self.shape:
            self.shape[-1] *= 2
        self.data_ptr = data_ptr
        self.data_len = data_len

    def __repr__(self) -> str:
        return f"TensorSpec({', '.join(f'{key}={value!r}' for key, value in vars(self).items())})"

    def _borrow(self) -> Lazy:
        tensor = Lazy.borrow(self, self.data_ptr, self.dtype, self.shape)
        if tensor.nbytes != self.data_len or (self.data_len and not self.data_ptr):
            raise SafetensorError(f"{self} needs {tensor.nbytes} bytes at a valid address")
        return tensor


def serialize(tensor_dict: Mapping[str, Any], metadata: Metadata = None) -> bytes:
    """The bytes of a checkpoint. Values are `TensorSpec`s, or anything that `Writer.add` takes."""
    return _native.serialize(_borrowed(tensor_dict), _pairs(metadata))


def serialize_file(
    tensor_dict: Mapping[str, Any], filename: StrPath, metadata: Metadata = None
) -> None:
    """As `serialize`, replacing a file atomically and durably."""
    try:
        _native.serialize_file(_borrowed(tensor_dict), os.fsdecode(filename), _pairs(metadata))
    except OSError as error:
        kind: type = type(error)
        raise saving_error(kind)(*error.args) from None


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor's name, with its "dtype", "shape" and "data"."""
    source = from_bytes(bytes)
    tensors = ((name, _native.read([source.tensor(name)])[0]) for name in source.names())
    return [
        (name, {"dtype": each.dtype, "shape": list(each.shape), "data": bytearray(each._bytes())})
        for name, each in tensors
    ]


class Writer:
    """Writes a checkpoint one tensor at a time, in constant memory.

    `out` appears when the `with` block ends, or on `close`. After an exception it is untouched.
    With a `max_shard_size` such as "5GB", `out` is a new folder, which gets shards and an index.
    """

    def __init__(
        self, out: StrPath, metadata: Metadata = None, *, max_shard_size: int | str | None = None
    ) -> None:
        self._metadata = _pairs(metadata)
        size = size_text(max_shard_size)
        self._writer: _native.Writer | None = _native.Writer(os.fsdecode(out), size)

    def add(self, name: str, tensor: Any) -> None:
        """Copies out a framework's tensor, a DLPack producer or a buffer, which is then free."""
        if self._writer is None:
            raise SafetensorError("the Writer is closed")
        self._writer.add(*_borrowed({name: tensor})[0])

    def close(self) -> None:
        """Writes the file. If that fails, as on a full disk, it can be called again."""
        if self._writer is not None:
            self._writer.finish(self._metadata)
            self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._writer = None
        self.close()
