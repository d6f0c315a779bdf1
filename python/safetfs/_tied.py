"""torch tensors that share memory, which a checkpoint has no way to say."""

from collections.abc import Container
from typing import NamedTuple

import torch

Tensors = dict[str, torch.Tensor]


def storage_ptr(tensor: torch.Tensor) -> int:
    """0 for a tensor that has no storage, such as a sparse one."""
    try:
        return tensor.untyped_storage().data_ptr()
    except NotImplementedError:
        return 0


def storage_size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def reach(tensor: torch.Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


class _Span(NamedTuple):
    """The bytes that a tensor reaches. Only those of one `space` can be compared."""

    space: tuple[str, int]
    start: int
    end: int


def _span(tensor: torch.Tensor) -> _Span:
    storage, start = storage_ptr(tensor), int(tensor.storage_offset()) * tensor.element_size()
    # Here a storage's pointer is the address of its bytes, so two storages can overlap, as those
    # of `from_numpy` do. Elsewhere it may be a handle: on MPS, the address of an MTLBuffer object.
    if tensor.device.type in ("cpu", "cuda"):
        storage, start = 0, storage + start
    return _Span((str(tensor.device), storage), start, start + reach(tensor))


def _groups(tensors: Tensors) -> list[list[str]]:
    """The names of each set of tensors whose bytes overlap, sorted."""
    spans = sorted(
        (_span(tensor), name)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and tensor.numel()
        and tensor.data_ptr()
    )
    groups: list[list[str]] = []
    reached = (("", 0), 0)
    for span, name in spans:
        if (span.space, span.start) >= reached:
            groups.append([])
        groups[-1].append(name)
        reached = max(reached, (span.space, span.end))
    return [sorted(group) for group in groups if len(group) > 1]


def refused(tensors: Tensors) -> Tensors:
    """`tensors`, unless saving them would silently untie some."""
    if not isinstance(tensors, dict):
        raise ValueError(f"expected a dict of tensors, not {type(tensors)}")
    if groups := _groups(tensors):
        raise RuntimeError(
            f"Some tensors share memory, and would be loaded as separate ones: {groups}. "
            "Use save_model, or clone them."
        )
    return tensors


def spares(tensors: Tensors, preferred: Container[str] = ()) -> dict[str, str]:
    """For each tensor that need not be saved, the one that has its data."""
    found: dict[str, str] = {}
    for group in _groups(tensors):
        spans = {name: _span(tensors[name]) for name in group}
        size = max(span.end for span in spans.values()) - min(span.start for span in spans.values())
        whole = [
            name
            for name, span in spans.items()
            if tensors[name].nbytes == size == span.end - span.start
        ]
        if not whole:
            raise RuntimeError(f"{group} share memory, and none of them covers it all: clone them")
        kept = min(whole, key=lambda name: name not in preferred)
        found |= {name: kept for name in group if name != kept}
    return found
