"""NumPy's indexing, on tensors that have not been read."""

from typing import Any

from ._errors import SliceError
from ._importing import importing
from ._native import Lazy


def select(tensor: Lazy, index: Any, may_read: bool = True) -> Lazy:
    items = index if isinstance(index, tuple) else (index,)
    if all(map(_is_basic, items)):
        return tensor.select(items)
    # Only lists and masks need NumPy.
    with importing:
        from . import _picking

    items = tuple(item if _is_basic(item) else _picking.as_array(item) for item in items)
    return _picking.pick(tensor, items, may_read)


def _is_basic(item: Any) -> bool:
    if item is None or item is ... or isinstance(item, slice):
        return True
    is_scalar = getattr(item, "ndim", 0) == 0 and not isinstance(item, (list, tuple, range))
    if is_scalar and "bool" in str(getattr(item, "dtype", type(item))):
        raise SliceError("a single bool is not an index: use None for a new axis")
    return is_scalar and hasattr(item, "__index__")
