"""Lists and masks: NumPy's advanced indexing, on tensors that have not been read.

An index that picks little becomes a list of places, and only those are read. For one that picks
much, that list would cost more than the tensor, so a caller that is about to read the result
can have NumPy index the tensor in memory.
"""

import math
import operator
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import SliceError
from ._native import Lazy

#: The memory that a place takes while it is worked out, with room to spare.
_PLACE_BYTES = 32
#: The largest tensor that is read whole only to save time.
_MOST_IN_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


class _Term(NamedTuple):
    """An item of an index, and the tensor's axes that it applies to. An integer is an array here,
    since beside a list it counts as one."""

    item: Any
    axes: range


def as_array(item: Any) -> NDArray[Any]:
    """A list, or any framework's tensor, as an array of bools or of integers."""
    try:
        array = np.asarray(item.cpu() if hasattr(item, "cpu") else item)
    except TypeError:
        # CuPy's arrays refuse to leave their device unless they are asked to.
        array = np.asarray(item.get() if hasattr(item, "get") else item.tolist())
    if array.dtype.kind == "b":
        return array
    if array.dtype.kind not in "iu" and (array.size or isinstance(item, np.ndarray)):
        raise SliceError(
            f"cannot index with {type(item).__name__} of {array.dtype}: "
            "use integers, slices, ..., None, or arrays of integers or bools"
        )
    return array.astype(np.int64, copy=False)


def pick(tensor: Lazy, items: tuple[Any, ...], may_read: bool) -> Lazy:
    """`tensor[items]`, where each item is a basic one or comes from `as_array`."""
    if tensor.dtype in ("F4", "F6_E2M3", "F6_E3M2"):
        return pick(tensor.unpacked(), items, may_read).packed()
    # All that the index can reach. Selecting it also checks the basic items.
    box = tensor.select(tuple(basic for item in items for basic in _reach(item)))
    terms = _terms(items, len(tensor.shape))
    arrays = [term for term in terms if isinstance(term.item, np.ndarray)]
    shape = _broadcast(arrays)
    for term in arrays:
        _check(term, tensor.shape, is_used=0 not in shape)
    if not may_read:
        return _gather(tensor, terms, shape)
    if math.prod(shape) * _PLACE_BYTES <= box.nbytes:
        picked = _gather(tensor, terms, shape)
        if picked.cost <= 2 * (box.cost + picked.nbytes) or box.nbytes > _MOST_IN_MEMORY:
            return picked
        del picked
    return _index_in_memory(tensor, terms)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _reach(item: Any) -> list[Any]:
    """The basic items that stand for it."""
    if isinstance(item, np.ndarray) and item.ndim:
        return [slice(None)] * (item.ndim if _is_mask(item) else 1)
    return [item]


def _terms(items: tuple[Any, ...], rank: int) -> list[_Term]:
    """With an ellipsis for whatever axes are left over."""
    if not any(item is ... for item in items):
        items = (*items, ...)
    counts = [0 if item is None or item is ... else len(_reach(item)) for item in items]
    terms, axis = [], 0
    for item, count in zip(items, counts, strict=True):
        end = axis + (rank - sum(counts) if item is ... else count)
        if not isinstance(item, np.ndarray) and hasattr(item, "__index__"):
            item = np.array(operator.index(item))
        terms.append(_Term(item, range(axis, end)))
        axis = end
    return terms


def _broadcast(arrays: list[_Term]) -> tuple[int, ...]:
    shapes = [(int(np.count_nonzero(a)),) if _is_mask(a) else a.shape for a, _ in arrays]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise SliceError(f"lists and masks of the shapes {shapes} do not broadcast") from None


def _check(term: _Term, shape: list[int], is_used: bool) -> None:
    """Like NumPy, it passes a mask's empty axes, and any integers of an index that picks none."""
    if _is_mask(term.item):
        for axis, size in zip(term.axes, term.item.shape, strict=True):
            if size not in (0, shape[axis]):
                raise SliceError(f"a mask of size {size} does not fit axis {axis} of {shape}")
    elif is_used:
        axis = term.axes[0]
        for at in (int(term.item.min()), int(term.item.max())):
            if not -shape[axis] <= at < shape[axis]:
                raise SliceError(
                    f"index {at} is out of range for axis {axis} of size {shape[axis]}"
                )


def _gather(tensor: Lazy, terms: list[_Term], shape: tuple[int, ...]) -> Lazy:
    sizes = tensor.shape
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    picks = np.zeros(shape, np.int64)
    # The other axes of the result, each a count and a stride.
    kept: list[tuple[int, int]] = []
    # For each array: its number in the index, and how many of those axes come before it.
    positions = []
    for number, (item, axes) in enumerate(terms):
        if isinstance(item, np.ndarray):
            positions.append((number, len(kept)))
            if _is_mask(item):
                picks += np.flatnonzero(item) * strides[axes[-1]]
            elif picks.size:
                at = item.astype(np.int64, copy=False)
                picks += np.where(at < 0, at + sizes[axes[0]], at) * strides[axes[0]]
        elif item is None:
            kept.append((1, 0))
        else:
            for axis in axes:
                taken = range(sizes[axis])[slice(None) if item is ... else item]
                picks += taken.start * strides[axis]
                kept.append((len(taken), taken.step * strides[axis] if len(taken) > 1 else 0))
    # The arrays' axes stand where the arrays did if those are adjacent, and otherwise first.
    (first, split), (last, _) = positions[0], positions[-1]
    if last - first >= len(positions):
        split = 0
    counts = [count for count, _ in kept]
    result = [*counts[:split], *shape, *counts[split:]]
    return tensor.gather(result, kept[:split], picks.reshape(-1), kept[split:])


def _index_in_memory(tensor: Lazy, terms: list[_Term]) -> Lazy:
    """Reads what the slices and integers leave, and has NumPy apply the rest."""
    to_read: list[Any] = []
    rest: list[Any] = []
    for item, _ in terms:
        if isinstance(item, slice):
            to_read.append(item)
            rest.append(slice(None))
        elif isinstance(item, np.ndarray) and item.ndim == 0:
            to_read.append(slice(int(item), int(item) + 1 or None))
            rest.append(0)
        else:
            to_read.extend([] if item is None else _reach(item))
            rest.append(item)
    # With even an idle ellipsis, NumPy would turn a mask of the whole tensor into lists.
    if rest[-1] is ...:
        rest.pop()
    box = tensor.select(tuple(to_read))
    width = box.nbytes // math.prod(box.shape) if box.nbytes else 1
    whole = np.frombuffer(memoryview(_native.read([box])[0]._bytes()), f"u{width}")
    whole = whole.reshape(box.shape)
    result = whole[tuple(rest)]
    picked = Lazy.borrow(result, result.ctypes.data, box.dtype, result.shape, result.strides)
    return picked.as_literal()
