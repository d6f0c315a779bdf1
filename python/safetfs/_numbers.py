"""The numbers that lazy tensors are combined with, and the dtypes of the results."""

import numbers
import struct

from . import _native
from ._importing import importing
from ._native import Lazy

_FLOATS = ("BF16", "F16", "F32", "F64")
_INTEGERS = ("BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64")
_LARGEST_F32 = 3.4028235e38


def as_number(value: object) -> int | float | None:
    """`value` as one of Python's own numbers, or None if it is no real number."""
    if isinstance(value, numbers.Integral):
        return int(value)
    # The floats of ml_dtypes are not registered as `Real`.
    is_scalar = type(value).__module__ == "ml_dtypes"
    return float(value) if isinstance(value, numbers.Real) or is_scalar else None  # type: ignore[arg-type]


def literal(number: int | float, dtype: str) -> Lazy:
    """A tensor of one number, for arithmetic whose result is of `dtype`."""
    if dtype in _INTEGERS:
        if not -(2**63) <= number < 2**64:
            raise OverflowError(f"{number} does not fit any integer dtype")
        own, code = ("I64", "<q") if number < 0 else ("U64", "<Q")
    else:
        if dtype != "F64" and _LARGEST_F32 < abs(number) < float("inf"):
            raise OverflowError(f"{number} does not fit {dtype}")
        own, code = "F64", "<d"
    return Lazy.of_bytes(struct.pack(code, number), own)


def dtype_with_number(dtype: str, number: int | float, divides: bool) -> str:
    """A number does not widen a tensor, unless that has no fractions to hold it."""
    if dtype in _INTEGERS and (divides or isinstance(number, float)):
        return "F64"
    return "I64" if dtype == "BOOL" else dtype


def common_dtype(left: str, right: str, divides: bool) -> str:
    """The dtype that NumPy gives to a result. BF16 with any other 16 bits gives F32."""
    if divides and left in _INTEGERS and right in _INTEGERS:
        return "F64"
    if left == right or not {left, right} <= {*_FLOATS, *_INTEGERS}:
        return left
    if {left, right} <= set(_FLOATS):
        return "F64" if "F64" in (left, right) else "F32"
    with importing:
        import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
        import numpy as np

    aliases = dict(_native.dtype_aliases())
    # The loops, unlike `result_type`, know BF16.
    return _native.dtype_name((np.empty(0, aliases[left]) + np.empty(0, aliases[right])).dtype.name)
