from typing import Any

import numpy as np

from .._errors import SafetensorError
from .._importing import importing
from .._native import Lazy, Tensor
from .base import ALIASES, Framework


class Adapter(Framework):
    name = "numpy"

    def wrap(self, tensor: Tensor) -> Any:
        if hasattr(np, ALIASES.get(tensor.dtype, tensor.dtype)):
            dtype = self.dtype_in(np, tensor.dtype)
        else:
            with importing:
                import ml_dtypes

            dtype = self.dtype_in(ml_dtypes, tensor.dtype)
        raw = np.frombuffer(memoryview(tensor._bytes()), np.uint8)
        if tensor.dtype == "F4":
            # ml_dtypes gives each its own byte. In a file, the first of a pair is the low half.
            raw = np.stack([raw & 15, raw >> 4], axis=1)
        return raw.view(dtype).reshape(tensor.shape)

    @staticmethod
    def borrow(value: Any) -> Lazy:
        array = np.asarray(value)
        name, shape = array.dtype.name, array.shape
        if name == ALIASES["F4"]:
            halves = array.reshape(-1).view(np.uint8) & 15
            if halves.size % 2:
                raise SafetensorError(f"F4 {list(shape)} is not a whole number of bytes")
            packed = halves[0::2] | halves[1::2] << 4
            return Lazy.borrow(packed, packed.ctypes.data, name, shape)
        is_big_endian = array.dtype.byteorder == ">"
        return Lazy.borrow(array, array.ctypes.data, name, shape, array.strides, is_big_endian)
