"""`load_state_dict`."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice, starmap
from math import inf
from typing import Any

from . import _frameworks
from ._errors import SafetensorError
from ._frameworks.base import Framework
from ._native import Lazy, Source
from ._sources import Allow, AnySource, Opening, allowed, metadata_of, open_source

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
    ranks: int | None = None,
    allow: Allow = (),
) -> StateDict:
    """Reads a checkpoint, or a list of shards, into memory of its own.

    The steps apply in this order, and the later ones see the new name.

    Args:
        rename: gives a tensor's new name, or None to skip it unread.
        slices: gives an index from a name and a shape, or None for the whole. Only that is read.
        dtype: casts the floats as `Checkpoint.cast` does, as they are read.
        transform: gives any number of (name, tensor) pairs for each tensor.
        variant: which of a folder's weights to take, such as "fp16".
        anonymous: for a remote source, send no credentials and look for none.
        ranks: how many ranks saved it, if its files do not say.
        allow: "mismatch" or "non-finite", to load such a result all the same.
    """
    adapter = _frameworks.get(framework, device, "pread")
    source = open_source(paths, Opening(variant, anonymous, ranks)).past_mounts()
    skipped = [name for name in source.unreadable() if rename and rename(name) is None]
    # Nothing here has been edited, so only the casts below can overflow.
    with closing(source.check_load(allowed(allow), skipped)) as permit:
        may_overflow = permit.non_finite
    spelling = "" if dtype is None else _frameworks.spelling(dtype)
    to_cast = set(source.cast_targets(spelling) if spelling else ())
    wanted: dict[str, str] = {}
    for stored_name in source.names():
        name = rename(stored_name) if rename else stored_name
        if name is not None:
            _put(wanted, name, stored_name, "rename")

    def narrowed(name: str, stored_name: str) -> tuple[str, Lazy]:
        tensor = source.tensor(stored_name)
        if slices and (index := slices(name, tuple(tensor.shape))) is not None:
            tensor = adapter.select(tensor, index)
        if stored_name in to_cast:
            tensor = tensor.cast(spelling, None if may_overflow else stored_name)
        return name, tensor

    result: dict[str, Any] = {}
    # A batch at a time, since a large mask reads its tensor as soon as it is applied.
    for batch in _batches(starmap(narrowed, wanted.items()), _BATCH_BYTES if transform else inf):
        for pair in zip(batch, adapter.load(list(batch.values())), strict=True):
            for name, loaded in (transform(*pair) or ()) if transform else [pair]:
                _put(result, name, loaded, "transform")
    return state_dict_of(result, adapter, source)
