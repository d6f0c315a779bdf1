"""The function that `Checkpoint.map` hands to the Rust code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _frameworks
from ._native import Lazy


@dataclass(frozen=True)
class Mapper:
    """Reads a tensor, and passes it through a user's function. It pickles if that does."""

    function: Callable[[str, Any], Any]
    framework: str

    def __call__(self, name: str, tensor: Lazy) -> Lazy:
        result = self.function(name, _frameworks.get(self.framework).load([tensor])[0])
        if result is None:
            raise TypeError(f"the function gave None for {name!r}: return the array")
        return _frameworks.borrow(name, result)
