"""torch tensors that share memory, which a checkpoint has no way to say."""

from collections.abc import Container

import torch

Tensors = dict[str, torch.Tensor]


def storage_ptr(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storage_size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def reach(tensor: torch.Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _end(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + reach(tensor)


def _groups(tensors: Tensors) -> list[list[str]]:
    """The names of each set of tensors whose addresses overlap, sorted."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), _end(tensor), name)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and tensor.numel()
        and tensor.data_ptr()
    )
    groups: list[list[str]] = []
    reached = ("", 0)
    for device, start, end, name in spans:
        if (device, start) >= reached:
            groups.append([])
        groups[-1].append(name)
        reached = max(reached, (device, end))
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
        start = min(tensors[name].data_ptr() for name in group)
        span = max(_end(tensors[name]) for name in group) - start
        whole = [
            name
            for name in group
            if tensors[name].nbytes == span == _end(tensors[name]) - tensors[name].data_ptr()
        ]
        if not whole:
            raise RuntimeError(f"{group} share memory, and none of them covers it all: clone them")
        kept = min(whole, key=lambda name: name not in preferred)
        found |= {name: kept for name in group if name != kept}
    return found
