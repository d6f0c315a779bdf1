"""NumPy's indexing, on tensors that have not been read."""

import operator
from typing import Any

from ._errors import SliceError
from ._native import Lazy


def select(tensor: Lazy, index: Any) -> Lazy:
    items = index if isinstance(index, tuple) else (index,)
    return tensor.select(items) if all(map(_is_basic, items)) else _gather(tensor, items)


def _is_basic(item: Any) -> bool:
    if item is None or item is ... or isinstance(item, slice):
        return True
    is_scalar = getattr(item, "ndim", 0) == 0 and not isinstance(item, (list, tuple, range))
    if is_scalar and "bool" in str(getattr(item, "dtype", type(item))):
        raise SliceError("a single bool is not an index: use None for a new axis")
    return is_scalar and hasattr(item, "__index__")


def _gather(tensor: Lazy, items: tuple[Any, ...]) -> Lazy:
    """Lists and masks: one basic slice for each position that they name, stacked."""
    import numpy as np

    items = tuple(item if _is_basic(item) else _as_array(item) for item in items)
    try:
        # An array with no bytes has NumPy check the index and work out the shape.
        shape = np.empty(tensor.shape, dtype=[])[items].shape
    except IndexError as error:
        raise SliceError(str(error)) from None

    flat: list[Any] = []
    for item in items:
        is_mask = isinstance(item, np.ndarray) and item.dtype == bool
        flat.extend(item.nonzero() if is_mask else [item])
    # Beside a list, an integer counts as one too.
    places = [n for n, item in enumerate(flat) if hasattr(item, "__index__")]
    parts = []
    for position in np.broadcast(*(flat[place] for place in places)):
        for place, at in zip(places, position, strict=True):
            flat[place] = operator.index(at)
        parts.append(tensor.select(tuple(flat)))

    # The new axes stand where the lists did if those are adjacent, and otherwise first.
    axis = 0
    if parts and places[-1] - places[0] == len(places) - 1:
        before, after = flat[: places[0]], flat[places[-1] + 1 :]
        axis = len(parts[0].shape) - len(after) if ... in before else len(before)
    return Lazy.stack(parts, tensor.dtype, shape, axis)


def _as_array(item: Any) -> Any:
    import numpy as np

    array = np.asarray(item.tolist() if hasattr(item, "tolist") else item)
    return array if array.size or array.dtype == bool else array.astype(int)
