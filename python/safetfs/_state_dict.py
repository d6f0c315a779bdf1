"""`load_state_dict`."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, starmap
from math import inf
from typing import Any

from . import _frameworks
from ._errors import SafetensorError
from ._frameworks.base import Framework
from ._indexing import select
from ._native import Lazy, Source
from ._sources import AnySource, metadata_of, open_source, warn

#: How much is read ahead of a transform, which may well drop or shrink what it is given.
_BATCH_BYTES = 256 << 20


class StateDict(dict[str, Any]):
    """Tensors by name, and what was true of them when they were loaded."""

    #: In bytes.
    total_size: int
    #: The framework's own dtypes.
    dtypes: set[Any]
    device: str
    metadata: dict[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the tensors alone, in a class that `torch.load` trusts."""
        return OrderedDict, (), None, None, iter(self.items())

    def __repr__(self) -> str:
        names = [str(name)[:100] for name in islice(self, 3)]
        shown = ", ".join([*map(repr, names), "..."] if len(self) > 3 else map(repr, names))
        return f"<safetfs.StateDict of {len(self)} tensors: {shown}>"

    def json_metadata(self, key: str = "config", default: Any = None) -> Any:
        """A metadata value parsed as JSON, or `default` if there is no such key."""
        try:
            return json.loads(self.metadata[key]) if key in self.metadata else default
        except ValueError as error:
            raise SafetensorError(f"the metadata value {key!r} is not JSON: {error}") from None


def state_dict_of(tensors: dict[str, Any], adapter: Framework, source: Source) -> StateDict:
    result = StateDict(tensors)
    result.total_size = sum(map(adapter.nbytes, result.values()))
    result.dtypes = {loaded.dtype for loaded in result.values()}
    result.device = str(adapter.device)
    result.metadata = metadata_of(source) or {}
    return result


def _batches(tensors: Iterable[tuple[str, Lazy]], limit: float) -> Iterator[dict[str, Lazy]]:
    batch: dict[str, Lazy] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > limit:
            yield batch
            batch, size = {}, 0
        batch[name] = tensor
        size += tensor.nbytes
    yield batch


def _put(tensors: dict[str, Any], name: str, tensor: Any, giver: str) -> None:
    if name in tensors:
        raise SafetensorError(f"{giver} gave the name {name!r} to two tensors")
    tensors[name] = tensor


def _is_changed(tensor: Lazy, dtype: object) -> bool:
    return tensor.cast(_frameworks.spelling(dtype)).dtype != tensor.dtype


def load_state_dict(
    paths: AnySource,
    framework: str = "pt",
    device: object = "cpu",
    rename: Callable[[str], str | None] | None = None,
    transform: Callable[[str, Any], Iterable[tuple[str, Any]] | None] | None = None,
    slices: Callable[[str, tuple[int, ...]], Any] | None = None,
    dtype: object = None,
    *,
    variant: str | None = None,
    anonymous: bool = False,
) -> StateDict:
    """Reads a checkpoint, or a list of shards, into memory of its own.

    The steps apply in this order, and the later ones see the new name.

    Args:
        rename: gives a tensor's new name, or None to skip it unread.
        slices: gives an index from a name and a shape, or None for the whole. Only that is read.
        dtype: casts F64, F32, F16 and BF16 tensors to one of those, as they are read.
        transform: gives any number of (name, tensor) pairs for each tensor.
        variant: which of a folder's weights to take, such as "fp16".
        anonymous: for a remote source, send no credentials and look for none.
    """
    adapter = _frameworks.get(framework, device, "pread")
    source = open_source(paths, variant, anonymous).past_mounts()
    wanted: dict[str, Lazy] = {}
    scales, rounded = set(() if dtype is None else source.names_of_scales()), []
    for stored_name in source.names():
        name = rename(stored_name) if rename else stored_name
        if name is not None:
            _put(wanted, name, source.tensor(stored_name), "rename")
            if stored_name in scales:
                rounded.append(stored_name)
    if rounded and any(_is_changed(source.tensor(name), dtype) for name in rounded):
        warn(
            f"dtype= also casts the scales of quantized weights, such as {rounded[0]!r}; "
            "Checkpoint.cast() leaves them alone, and Checkpoint.dequantize() applies them"
        )

    def narrowed(name: str, tensor: Lazy) -> tuple[str, Lazy]:
        if slices and (index := slices(name, tuple(tensor.shape))) is not None:
            tensor = select(tensor, index)
        return name, tensor if dtype is None else tensor.cast(_frameworks.spelling(dtype))

    result: dict[str, Any] = {}
    # A batch at a time, since a large mask reads its tensor as soon as it is applied.
    for batch in _batches(starmap(narrowed, wanted.items()), _BATCH_BYTES if transform else inf):
        for pair in zip(batch, adapter.load(list(batch.values())), strict=True):
            for name, loaded in (transform(*pair) or ()) if transform else [pair]:
                _put(result, name, loaded, "transform")
    return state_dict_of(result, adapter, source)
