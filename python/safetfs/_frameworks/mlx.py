from typing import Any

import mlx.core as mx
import numpy as np

from .._importing import importing
from .._native import Lazy, Tensor
from . import numpy


class Adapter(numpy.Adapter):
    """BF16 travels as 16-bit integers, since NumPy's buffer protocol has no word for it."""

    name = "mlx"

    def wrap(self, tensor: Tensor) -> Any:
        dtype = mx.bool_ if tensor.dtype == "BOOL" else self.dtype_in(mx, tensor.dtype)
        array = super().wrap(tensor)
        if dtype == mx.bfloat16:
            return mx.array(array.view(np.uint16)).view(dtype)
        return mx.array(array, dtype)

    @staticmethod
    def borrow(value: Any) -> Lazy:
        if value.dtype == mx.bfloat16:
            with importing:
                import ml_dtypes

            value = np.asarray(value.view(mx.uint16)).view(ml_dtypes.bfloat16)
        return numpy.Adapter.borrow(value)
