from typing import Any

import jax.numpy as jnp

from .._native import Tensor
from . import numpy


class Adapter(numpy.Adapter):
    name = "jax"

    def wrap(self, tensor: Tensor) -> Any:
        return jnp.asarray(super().wrap(tensor))
