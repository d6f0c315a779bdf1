from typing import Any

import numpy as np
import tensorflow as tf

from .._native import Lazy, Tensor
from . import numpy


class Adapter(numpy.Adapter):
    name = "tensorflow"

    def wrap(self, tensor: Tensor) -> Any:
        array = super().wrap(tensor)
        try:
            dtype = tf.as_dtype(array.dtype)
        except TypeError:
            raise self.lacks(tensor.dtype) from None
        return tf.convert_to_tensor(array, dtype)

    @staticmethod
    def borrow(value: Any) -> Lazy:
        # Asked by NumPy, TensorFlow fails to give a scalar of an ml_dtypes type.
        return numpy.Adapter.borrow(value.numpy())

    def nbytes(self, value: Any) -> int:
        return int(value.shape.num_elements() * np.dtype(value.dtype.as_numpy_dtype).itemsize)
