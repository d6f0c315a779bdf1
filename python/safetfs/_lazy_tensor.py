"""`LazyTensor`, and the functions that make one from others."""

import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, SupportsIndex

from . import _frameworks, _native, _numbers
from ._errors import SafetensorError, ShapeError
from ._indexing import select
from ._native import Lazy, Source
from ._pickling import Picklable
from ._sources import Allow, allowed


class LazyTensor:
    """A tensor that has not been read. Indexing, rearranging and arithmetic give another, and only
    converting or saving one reads it."""

    # Above NumPy's scalars, so that `np.sqrt(2) * tensor` stays lazy, and below its arrays.
    __array_priority__ = -1.0

    def __init__(self, tensor: Lazy, checkpoint: Picklable[Source] | None = None) -> None:
        self._picklable = Picklable(tensor, checkpoint)

    @property
    def _lazy(self) -> Lazy:
        return self._picklable.get()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._lazy.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        """As a header spells it, such as "BF16"."""
        return self._lazy.dtype

    @property
    def nbytes(self) -> int:
        return self._lazy.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "LazyTensor":
        return LazyTensor(select(self._lazy, index, may_read=False), self._picklable.base)

    @property
    def T(self) -> "LazyTensor":
        """With its axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    def permute(self, *axes: SupportsIndex | Iterable[SupportsIndex]) -> "LazyTensor":
        """With its axes in this order."""
        return _made_by({"permute": [_axis(it, self.ndim) for it in _integers(axes)]}, [self])

    def transpose(self, *axes: SupportsIndex | Iterable[SupportsIndex]) -> "LazyTensor":
        """Given two numbers, it swaps those axes, as in torch. Otherwise it is as in NumPy: it
        takes an order of all the axes, or reverses them."""
        if len(axes) != 2:
            return self.permute(*axes) if axes else self.T
        first, second = (_axis(it, self.ndim) for it in _integers(axes))
        order = list(range(self.ndim))
        order[first], order[second] = second, first
        return self.permute(order)

    def reshape(self, *shape: SupportsIndex | Iterable[SupportsIndex]) -> "LazyTensor":
        """With its elements in this shape. One size can be -1, for what is left."""
        sizes = _integers(shape)
        known = math.prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known > 0 and math.prod(self.shape) % known == 0:
            sizes[sizes.index(-1)] = math.prod(self.shape) // known
        if any(size < 0 for size in sizes):
            raise ShapeError(f"{self.dtype} {list(self.shape)} cannot be reshaped to {sizes}")
        return _made_by({"reshape": sizes}, [self])

    def split(
        self, sections: SupportsIndex | Iterable[SupportsIndex], axis: SupportsIndex = 0
    ) -> list["LazyTensor"]:
        """As `numpy.split`: into that many equal parts, or at those indices."""
        axis = _axis(axis, self.ndim)
        size = self.shape[axis]
        if _is_several(sections):
            cuts = _integers([sections])
        else:
            [count] = _integers([sections])
            if count < 1 or size % count:
                raise ShapeError(
                    f"an axis of {size} does not split into {count} equal parts\n"
                    "hint: give the number of parts, or a list of the indices to cut at"
                )
            cuts = [size // count * number for number in range(1, count)]
        before = (slice(None),) * axis
        return [self[(*before, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]

    def astype(self, dtype: object) -> "LazyTensor":
        """In another dtype. Reading a value that does not fit is an error."""
        return _made_by({"astype": _dtype_name(dtype)}, [self])

    def _combined(self, name: str, other: object, is_reversed: bool = False) -> "LazyTensor":
        divides = name == "divide"
        if isinstance(other, LazyTensor):
            dtype = _numbers.common_dtype(self.dtype, other.dtype, divides)
        elif (number := _numbers.as_number(other)) is not None:
            dtype = _numbers.dtype_with_number(self.dtype, number, divides)
            other = LazyTensor(_numbers.literal(number, dtype))
        else:
            return NotImplemented  # type: ignore[no-any-return]
        operands = [other, self] if is_reversed else [self, other]
        return _made_by({"arithmetic": [name, dtype]}, operands)

    def __add__(self, other: "LazyTensor | float") -> "LazyTensor":
        return self._combined("add", other)

    def __radd__(self, other: float) -> "LazyTensor":
        return self._combined("add", other, is_reversed=True)

    def __sub__(self, other: "LazyTensor | float") -> "LazyTensor":
        return self._combined("subtract", other)

    def __rsub__(self, other: float) -> "LazyTensor":
        return self._combined("subtract", other, is_reversed=True)

    def __mul__(self, other: "LazyTensor | float") -> "LazyTensor":
        return self._combined("multiply", other)

    def __rmul__(self, other: float) -> "LazyTensor":
        return self._combined("multiply", other, is_reversed=True)

    def __truediv__(self, other: "LazyTensor | float") -> "LazyTensor":
        return self._combined("divide", other)

    def __rtruediv__(self, other: float) -> "LazyTensor":
        return self._combined("divide", other, is_reversed=True)

    def __neg__(self) -> "LazyTensor":
        return self * -1

    def numpy(self, *, allow: Allow = ()) -> Any:
        """Reads it into a new NumPy array. BF16 and fp8 come as the types of ml_dtypes."""
        return self._load("np", "cpu", allow)

    def torch(self, device: object = "cpu", *, allow: Allow = ()) -> Any:
        """Reads it into a new torch tensor."""
        return self._load("pt", device, allow)

    def _load(self, framework: str, device: object, allow: Allow) -> Any:
        with closing(self._lazy.permit(allowed(allow))):
            return _frameworks.get(framework, device).load([self._lazy])[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a LazyTensor has to be read, so there is no array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The CPU."""
        return (1, 0)

    def __dlpack__(self, **options: Any) -> Any:
        return _native.read([self._lazy])[0].__dlpack__(**options)

    def __repr__(self) -> str:
        return f"<safetfs.LazyTensor {self.dtype} {list(self.shape)}>"


def concat(tensors: Iterable[Any], axis: SupportsIndex = 0) -> LazyTensor:
    """Joins tensors of one dtype along an axis that they have. An array among them is copied."""
    parts = _as_lazy(tensors)
    return _made_by({"concat": _axis(axis, parts[0].ndim)}, parts)


def stack(tensors: Iterable[Any], axis: SupportsIndex = 0) -> LazyTensor:
    """Joins tensors of one shape and dtype along a new axis. An array among them is copied."""
    parts = _as_lazy(tensors)
    shape = parts[0].shape
    if odd := [part.shape for part in parts if part.shape != shape]:
        raise ShapeError(f"the shapes {list(shape)} and {list(odd[0])} cannot be stacked")
    axis = _axis(axis, len(shape) + 1)
    return concat([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


def zeros(shape: SupportsIndex | Iterable[SupportsIndex], dtype: object = "F32") -> LazyTensor:
    """A tensor of zeros, which takes no memory."""
    sizes = _integers([shape])
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{sizes} is no shape, since a size is negative")
    return _made_by({"zeros": {"dtype": _dtype_name(dtype), "shape": sizes}}, [])


def fixed(name: str, value: Any) -> Lazy:
    """A tensor that stays as it is now, whatever becomes of `value`."""
    tensor = _frameworks.borrow(name, value)
    if isinstance(value, LazyTensor):
        return tensor
    return _native.read([tensor])[0]._as_lazy().as_literal()


def _as_lazy(tensors: Iterable[Any]) -> list[LazyTensor]:
    parts = [
        it if isinstance(it, LazyTensor) else LazyTensor(fixed(f"tensor {number}", it))
        for number, it in enumerate(tensors)
    ]
    if not parts:
        raise ShapeError("there are no tensors to join")
    return parts


def _made_by(operation: dict[str, Any], inputs: Sequence[LazyTensor]) -> LazyTensor:
    """`operation` is the JSON form of the Rust type `Operation`."""
    tensors = [each._lazy for each in inputs]
    try:
        made = Lazy.made_by(json.dumps(operation), tensors)
    except SafetensorError as error:
        raise ShapeError(*error.args) from None
    return LazyTensor(made, next(filter(None, (each._picklable.base for each in inputs)), None))


def _is_several(given: object) -> bool:
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0


def _integers(given: Sequence[Any]) -> list[int]:
    """The numbers among a call's arguments, which can also be one sequence of them."""
    several = given[0] if len(given) == 1 and _is_several(given[0]) else given
    numbers = [operator.index(each) for each in several]
    if any(abs(number) >= 2**63 for number in numbers):
        raise ShapeError(f"{numbers} has a number that is larger than any size")
    return numbers


def _axis(axis: SupportsIndex, ndim: int) -> int:
    number = operator.index(axis)
    if not -ndim <= number < ndim:
        raise ShapeError(f"there is no axis {number} among {ndim}")
    return number % ndim


def _dtype_name(dtype: object) -> str:
    spelling = "int64" if dtype is int else _frameworks.spelling(dtype)
    return _native.dtype_name(re.sub("^fp(?=16|32|64)", "f", spelling))
