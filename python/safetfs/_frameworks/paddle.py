from typing import Any

import numpy as np
import paddle

from .._native import Lazy, Tensor
from . import numpy, spelling


class Adapter(numpy.Adapter):
    """Paddle takes uint16 for BF16, and gives fp8 as int8."""

    name = "paddle"
    has_devices = True

    def wrap(self, tensor: Tensor) -> Any:
        if tensor.dtype in ("U16", "U32", "U64"):
            raise self.lacks(tensor.dtype)
        dtype, array = self.dtype_in(paddle, tensor.dtype), super().wrap(tensor)
        place = str(self.device).replace("cuda", "gpu")
        if tensor.dtype.startswith("F8"):
            flat = paddle.to_tensor(array.view(np.int8).reshape(-1), place=place)
            return flat.view(dtype).reshape(array.shape)
        return paddle.to_tensor(
            array.view(np.uint16) if tensor.dtype == "BF16" else array, place=place
        )

    @staticmethod
    def borrow(value: Any) -> Lazy:
        array = value.numpy()
        return Lazy.borrow(
            array, array.ctypes.data, spelling(value.dtype), array.shape, array.strides
        )

    def nbytes(self, value: Any) -> int:
        return int(value.size * value.element_size())
