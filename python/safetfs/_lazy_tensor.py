"""`LazyTensor`."""

from typing import Any

from . import _frameworks, _native
from ._indexing import select
from ._native import Lazy, Source
from ._pickling import Picklable


class LazyTensor:
    """A tensor of a `Checkpoint`. Indexing it gives another, and only converting one reads it."""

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
        return LazyTensor(select(self._lazy, index), self._picklable.base)

    def numpy(self) -> Any:
        """Reads it into a new NumPy array. BF16 and fp8 come as the types of ml_dtypes."""
        return _frameworks.get("np").load([self._lazy])[0]

    def torch(self, device: object = "cpu") -> Any:
        """Reads it into a new torch tensor."""
        return _frameworks.get("pt", device).load([self._lazy])[0]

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
