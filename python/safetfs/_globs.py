"""The patterns that pick tensors by name."""

from collections.abc import Iterable

Globs = str | Iterable[str]


def listed(*given: Globs) -> list[str]:
    globs = [glob for each in given for glob in ([each] if isinstance(each, str) else each)]
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"names and patterns are strings, not {glob!r}")
    return globs


def filter_of(only: Globs | None, exclude: Globs) -> dict[str, list[str]] | None:
    """None for an empty `only`, which picks no tensor. To a filter it would mean every one."""
    globs = [] if only is None else listed(only)
    return {"only": globs, "except": listed(exclude)} if globs or only is None else None
