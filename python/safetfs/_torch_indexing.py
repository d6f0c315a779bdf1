"""torch's indexing, in terms of NumPy's."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

#: A list shorter than this that holds lists or slices is taken for a tuple.
_SHORT = 32


def _items(index: Any) -> tuple[Any, ...]:
    if isinstance(index, tuple):
        return index
    if isinstance(index, list) and len(index) < _SHORT:
        kinds = torch.Tensor, Sequence, slice, type(...), type(None)
        if any(isinstance(item, kinds) or getattr(item, "ndim", 0) > 0 for item in index):
            return tuple(index)
    return (index,)


def _is_mask(item: Any) -> bool:
    return str(getattr(item, "dtype", "")).endswith(("bool", "uint8")) and item.ndim > 0


def _is_integer(item: Any) -> bool:
    is_bool = "bool" in str(getattr(item, "dtype", type(item)))
    return hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0 and not is_bool


def _is_array(item: Any) -> bool:
    return isinstance(item, Sequence) or getattr(item, "ndim", 0) > 0


def numpy_steps(index: Any, rank: int) -> list[tuple[Any, ...]]:
    """The indexes that give in turn what `index` gives in torch. There, bytes are a mask, an
    integer takes its axis away before any list is looked at, and an ellipsis that stands for no
    axis does not part the lists around it."""
    items = tuple(item != 0 if _is_mask(item) else item for item in _items(index))
    if not any(map(_is_array, items)):
        return [items]
    others = tuple(item for item in items if item is not ...)
    if len(others) == len(items) - 1 and sum(map(_axes_of, others)) == rank:
        items = others
    if not any(map(_is_integer, items)):
        return [items]
    first: list[Any] = []
    for item in items:
        if _is_integer(item):
            first.append(operator.index(item))
        elif item is ...:
            first.append(item)
        else:
            first += [slice(None)] * _axes_of(item)
    return [tuple(first), tuple(item for item in items if not _is_integer(item))]


def _axes_of(item: Any) -> int:
    """How many axes it takes. A list goes by its first value, and is checked when it is used."""
    if item is None:
        return 0
    depth = 0
    while isinstance(item, list | tuple) and item:
        depth, item = depth + 1, item[0]
    is_bool = "bool" in str(getattr(item, "dtype", type(item)))
    return depth + int(getattr(item, "ndim", 0)) if is_bool else 1
