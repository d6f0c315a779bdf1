"""`safe_open`."""

from types import TracebackType
from typing import IO, Any, Self

from . import _frameworks
from ._errors import SafetensorError
from ._frameworks.base import Framework
from ._native import Lazy, Source
from ._sources import AnySource, Opening, metadata_of, open_source


class Slice:
    """A tensor that is read only as far as it is indexed."""

    def __init__(self, tensor: Lazy, framework: Framework) -> None:
        self._tensor = tensor
        self._framework = framework

    def get_shape(self) -> list[int]:
        return self._tensor.shape

    def get_dtype(self) -> str:
        """As a header spells it, such as "BF16"."""
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        return self._framework.load([self._framework.select(self._tensor, index)])[0]

    def __repr__(self) -> str:
        return f"<safetfs.Slice {self.get_dtype()} {self.get_shape()}>"


class safe_open:
    """Opens a checkpoint lazily.

    Args:
        filename: a file, an index, a model's folder, a list of files, a mount or a tree in one, a
            copied `tensors/` folder, a URL such as "hf://org/model", or an open file.
        framework: "pt", "np", "tf", "flax", "mlx" or "paddle".
        device: where the tensors go, such as "cpu", "cuda:0", 0 or "mps".
        backend: "mmap" maps tensors copy-on-write; "pread" reads them into their own memory.
        writable_tensors: if false, tensors may be read-only memory that processes share.
        variant: which of a folder's weights to take, such as "fp16".
        anonymous: for a remote source, send no credentials and look for none.
    """

    def __init__(
        self,
        filename: AnySource,
        framework: str,
        device: object = "cpu",
        *,
        backend: str = "mmap",
        writable_tensors: bool = True,
        variant: str | None = None,
        anonymous: bool = False,
    ) -> None:
        adapter = _frameworks.get(framework, device, backend, writable_tensors)
        source = open_source(filename, Opening(variant, anonymous)).past_mounts()
        self._state: tuple[Source, Framework] | None = (source, adapter)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        _exc_type: type[BaseException] | None,
        _exc_value: BaseException | None,
        _traceback: TracebackType | None,
    ) -> None:
        self._state = None

    def __repr__(self) -> str:
        if self._state is None:
            return "<safetfs.safe_open: closed>"
        source, framework = self._state
        return f"<safetfs.safe_open for {framework.name}: {source.describe()}>"

    def _opened(self) -> tuple[Source, Framework]:
        if self._state is None:
            raise SafetensorError("File is closed: use it inside its `with` block")
        return self._state

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        return self._opened()[0].names()

    def metadata(self) -> dict[str, str] | None:
        return metadata_of(self._opened()[0])

    def header(self) -> dict[str, Any]:
        """The parsed header, for the tensors laid end to end in the order of `offset_keys`. For
        one conforming file, that is its own."""
        source, metadata = self._opened()[0], self.metadata()
        header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
        end = 0
        for name in source.names():
            tensor = source.tensor(name)
            start, end = end, end + tensor.nbytes
            header[name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
        return header

    def get_tensor(self, name: str) -> Any:
        source, framework = self._opened()
        return framework.load([source.tensor(name)])[0]

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor, read in parallel."""
        source, framework = self._opened()
        return framework.load_all(source)

    def get_slice(self, name: str) -> Slice:
        source, framework = self._opened()
        return Slice(source.tensor(name), framework)


class _safe_open_handle(safe_open):
    """`safe_open` for an open file, under the name that safetensors gives it."""

    def __init__(
        self,
        f: IO[bytes] | IO[str],
        framework: str,
        device: object = "cpu",
        *,
        backend: str = "mmap",
        writable_tensors: bool = True,
    ) -> None:
        super().__init__(f, framework, device, backend=backend, writable_tensors=writable_tensors)
