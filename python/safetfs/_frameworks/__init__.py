"""One small adapter for each framework, imported only when it is used."""

import importlib
import re
from typing import Any

from .. import _devices
from .._errors import NotATensorError, SafetensorError
from .._importing import importing
from .._native import Lazy
from .base import Framework

_ADAPTERS = {
    **dict.fromkeys(["pt", "torch", "pytorch"], "torch"),
    **dict.fromkeys(["np", "numpy"], "numpy"),
    **dict.fromkeys(["tf", "tensorflow"], "tensorflow"),
    **dict.fromkeys(["flax", "jax"], "jax"),
    "mlx": "mlx",
    "paddle": "paddle",
}


def _adapter(name: str) -> type[Framework]:
    with importing:
        adapter: type[Framework] = importlib.import_module(f".{_ADAPTERS[name]}", __name__).Adapter
    return adapter


def get(
    name: str, device: object = "cpu", backend: str = "pread", writable: bool = True
) -> Framework:
    if name not in _ADAPTERS:
        raise SafetensorError(f"framework {name} is invalid: give one of {', '.join(_ADAPTERS)}")
    if backend not in ("mmap", "pread"):
        raise SafetensorError(f'backend "{backend}" is invalid: give "mmap" or "pread"')
    return _adapter(name)(_devices.parse(device), mapped=backend == "mmap", writable=writable)


def borrow(name: str, value: Any) -> Lazy:
    """Any tensor or buffer as something to save, with no copy where it can be helped."""
    if isinstance(lazy := getattr(value, "_lazy", None), Lazy):
        return lazy
    packages = (
        kind.__module__.partition(".")[0].removesuffix("lib") for kind in type(value).__mro__
    )
    try:
        if framework := next((package for package in packages if package in _ADAPTERS), None):
            return _adapter(framework).borrow(value)
        if hasattr(value, "__dlpack__"):
            return Lazy.from_dlpack(value)
        try:
            view = memoryview(value)
        except TypeError:
            raise NotATensorError(
                f"{name!r} is not a tensor or a buffer, but {type(value)}: "
                "give an array, bytes or a TensorSpec"
            ) from None
        return _adapter("numpy").borrow(view)
    except SafetensorError as error:
        raise SafetensorError(f"cannot save {name!r}: {error}") from None


def spelling(dtype: object) -> str:
    """The name within any framework's way of printing a dtype."""
    text = dtype.__name__ if isinstance(dtype, type) else str(getattr(dtype, "name", dtype))
    word = "".join(re.findall(r"\w+", text)[-1:]).lower()
    return "float64" if dtype is float else {"half": "float16", "double": "float64"}.get(word, word)
