"""Opening whatever a caller gives as a checkpoint."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

from ._errors import CheckpointWarning
from ._native import Source

StrPath: TypeAlias = str | os.PathLike[str]
#: "mismatch", "non-finite", or both.
Allow: TypeAlias = str | Iterable[str]
AnySource: TypeAlias = StrPath | Sequence[StrPath] | IO[bytes] | IO[str]


class Opening(NamedTuple):
    """How a source is to be opened."""

    variant: str | None = None
    anonymous: bool = False
    ranks: int | None = None


def paths_of(given: StrPath | Sequence[StrPath]) -> list[str]:
    several = [given] if isinstance(given, (str, bytes, os.PathLike)) else given
    if not several:
        raise ValueError("no checkpoint was given: the list of paths is empty")
    return [os.fsdecode(path) for path in several]


def open_source(given: AnySource, opening: Opening) -> Source:
    if isinstance(given, (str, bytes, os.PathLike, Sequence)):
        return _warned(Source(paths_of(given), opening))
    if not hasattr(given, "read"):
        raise TypeError(f"expected a path, a list of paths or an open file, not {type(given)}")
    # A temporary file wraps a real one, and a file in text mode wraps a binary one.
    file: Any = getattr(given, "file", given)
    file = file if isinstance(file, io.IOBase) else given
    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    # The descriptor of a gzip stream, say, does not have the bytes that the object gives.
    if not isinstance(getattr(binary, "raw", binary), io.FileIO):
        binary.seek(0)
        return from_bytes(binary.read())
    if given.writable():
        given.flush()
    name = getattr(given, "name", None)
    return _warned(
        Source.from_descriptor(given.fileno(), name if isinstance(name, str) else "file")
    )


def from_bytes(data: bytes) -> Source:
    return _warned(Source.from_bytes(data if isinstance(data, bytes) else bytes(memoryview(data))))


def metadata_of(source: Source) -> dict[str, str] | None:
    pairs = source.metadata()
    return None if pairs is None else dict(pairs)


def allowed(allow: Allow) -> list[str]:
    return [allow] if isinstance(allow, str) else list(allow)


def size_text(size: int | str | None) -> str | None:
    """A number of bytes or a size such as "5GB", as the Rust code takes both."""
    return None if size is None else str(size)


def warn(message: str) -> None:
    """Warns on behalf of the first caller outside this package."""
    ours, level = (os.path.dirname(__file__), contextlib.__file__), 1
    while sys._getframe(level - 1).f_code.co_filename.startswith(ours):
        level += 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def _warned(source: Source) -> Source:
    for message in source.warnings():
        warn(message)
    return source
