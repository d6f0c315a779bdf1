"""What the adapters share: reading on the CPU, and leaving each only its own conversions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from typing import Any, ClassVar

from .. import _native
from .._devices import CPU, Device
from .._errors import SafetensorError
from .._indexing import select
from .._native import Lazy, Source, Tensor

#: What NumPy, ml_dtypes and most frameworks call each dtype of a header.
ALIASES = {name: alias for name, alias in _native.dtype_aliases() if not name.startswith("F6_")}


class Framework(ABC):
    name: ClassVar[str]
    #: Whether a device other than the CPU can be asked for.
    has_devices: ClassVar[bool] = False
    #: Whether safetensors maps its tensors. Where it copies, programs go on to overwrite the file.
    maps_writable: ClassVar[bool] = False
    #: Whether those are mapped even if they are unaligned, as safetensors has it.
    #: `install` sets it, since reading them would take more time or memory than it did before.
    maps_unaligned: ClassVar[bool] = False

    def __init__(self, device: Device, mapped: bool, writable: bool) -> None:
        if device != CPU and not self.has_devices:
            raise SafetensorError(f"Device {device} is not supported for framework {self.name}")
        self.device = device
        self.mapped = mapped and (self.maps_writable or not writable)
        self.writable = writable
        self.unaligned = self.maps_writable and self.maps_unaligned

    @abstractmethod
    def wrap(self, tensor: Tensor) -> Any:
        """The framework's tensor, over the same memory if it can be."""

    @staticmethod
    @abstractmethod
    def borrow(value: Any) -> Lazy:
        """The framework's tensor as something to save."""

    def nbytes(self, value: Any) -> int:
        return int(value.nbytes)

    def load(self, tensors: list[Lazy]) -> list[Any]:
        # Each is let go as soon as it is wrapped, since some frameworks copy.
        read = _native.read(tensors, self.mapped, self.writable, self.unaligned)[::-1]
        return [self.wrap(read.pop()) for _ in tensors]

    def load_all(self, source: Source, allow: Sequence[str] = ()) -> dict[str, Any]:
        names = source.names()
        with closing(source.check_load(allow, [])):
            return dict(zip(names, self.load([source.tensor(it) for it in names]), strict=True))

    def select(self, tensor: Lazy, index: Any) -> Lazy:
        """`tensor[index]`, by this framework's rules."""
        return select(tensor, index)

    def dtype_in(self, namespace: object, dtype: str) -> Any:
        """The attribute of `namespace` that stands for a header's dtype."""
        found = getattr(namespace, ALIASES.get(dtype, dtype), None)
        if found is None:
            raise self.lacks(dtype)
        return found

    def lacks(self, dtype: str) -> SafetensorError:
        return SafetensorError(
            f"{self.name} has no dtype for {dtype}: its raw bytes are in a mount"
        )
