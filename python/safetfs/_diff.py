"""`diff`."""

import json
import math
from typing import Any

from . import _native
from ._checkpoint import Checkpoint
from ._globs import Globs, filter_of
from ._sources import Allow, AnySource, allowed, warn


def diff(
    old: AnySource | Checkpoint,
    new: AnySource | Checkpoint,
    *,
    only: Globs | None = None,
    exclude: Globs = (),
    atol: float | None = None,
    rtol: float | None = None,
    allow: Allow = (),
) -> dict[str, Any]:
    """Compares two checkpoints, and gives the report of `safetfs diff --json`.

    Args:
        only, exclude: the tensors to compare, and those to leave out.
        atol, rtol: a tensor is unchanged if every |new - old| is at most atol + rtol * |old|.
        allow: "non-finite", to compare edits that overflow all the same.
    """
    if (names := filter_of(only, exclude)) is None:
        raise ValueError("diff() was given no pattern in `only`, and would compare nothing")
    tolerance = None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0)
    if not all(0 <= each < math.inf for each in tolerance or ()):
        raise ValueError("atol and rtol have to be finite, and not negative")
    first, second = (it if isinstance(it, Checkpoint) else Checkpoint(it) for it in (old, new))
    sides = first._source, second._source
    text, warnings = _native.diff(*sides, json.dumps(names), tolerance, allowed(allow))
    for message in warnings:
        warn(message)
    report: dict[str, Any] = json.loads(text)
    return report
