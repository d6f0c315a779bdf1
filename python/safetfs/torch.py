"""The functions of `safetensors.torch`."""

import torch

from . import _frameworks, _tied
from ._open import safe_open
from ._serialize import Metadata, serialize, serialize_file
from ._sources import AnySource, StrPath, from_bytes
from ._tied import storage_ptr, storage_size

__all__ = [
    "load",
    "load_file",
    "load_model",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]


def save(tensors: dict[str, torch.Tensor], metadata: Metadata = None) -> bytes:
    return serialize(_tied.refused(tensors), metadata)


def save_file(
    tensors: dict[str, torch.Tensor], filename: StrPath, metadata: Metadata = None
) -> None:
    serialize_file(_tied.refused(tensors), filename, metadata)


def load(data: bytes) -> dict[str, torch.Tensor]:
    return _frameworks.get("pt").load_all(from_bytes(data))


def load_file(
    filename: AnySource, device: object = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    return safe_open(filename, "pt", device, backend=backend).get_tensors()


def save_model(
    model: torch.nn.Module,
    filename: StrPath,
    metadata: Metadata = None,
    force_contiguous: bool = True,
) -> None:
    """Saves one of each set of tied weights. The metadata says which one stands for the others.

    `force_contiguous` changes nothing, since tensors of any layout can be saved.
    """
    tensors = model.state_dict()
    spares = _tied.spares(tensors)
    if spares:
        metadata = {**(metadata or {})}
        metadata |= {name: kept for name, kept in spares.items() if name not in metadata}
    save_file({name: tensors[name] for name in tensors if name not in spares}, filename, metadata)


def load_model(
    model: torch.nn.Module,
    filename: AnySource,
    strict: bool = True,
    device: object = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Loads what `save_model` wrote, and returns the missing and the unexpected names."""
    tensors = load_file(filename, device, backend=backend)
    spares = _tied.spares(model.state_dict(), preferred=tensors)
    outcome = model.load_state_dict(tensors, strict=False)
    missing = set(outcome.missing_keys) - set(spares)
    unexpected = [*outcome.unexpected_keys, *(name for name in spares if name in tensors)]
    if strict and (missing or unexpected):
        kinds = {"Missing": missing, "Unexpected": unexpected}
        faults = [f"{kind} key(s): {sorted(names)}" for kind, names in kinds.items() if names]
        raise RuntimeError(
            f"the checkpoint does not fit {type(model).__name__}. {'. '.join(faults)}"
        )
    return missing, unexpected
