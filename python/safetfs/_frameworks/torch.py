import warnings
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from .. import _devices
from .._errors import MetaTensorError, SafetensorError
from .._native import Lazy, Tensor
from .._tied import reach
from .._torch_indexing import numpy_steps
from . import spelling
from .base import Framework


def _check_storage(tensor: torch.Tensor) -> None:
    """FSDP frees a parameter's storage under it, and a DTensor has none of its own."""
    if tensor.numel() == 0:
        return
    needed = int(tensor.storage_offset()) * tensor.element_size() + reach(tensor)
    is_elsewhere = tensor.device.type not in ("cpu", "cuda")
    if not is_elsewhere and (tensor.data_ptr() == 0 or tensor.untyped_storage().nbytes() < needed):
        raise SafetensorError("it has no memory of its own: gather it first, as by full_tensor()")


class Adapter(Framework):
    """torch holds F4 as pairs, so its last axis is half the checkpoint's."""

    name = "torch"
    has_devices = True
    maps_writable = True

    def _layout(self, tensor: Lazy | Tensor) -> tuple[torch.dtype, list[int]]:
        shape = list(tensor.shape)
        if tensor.dtype != "F4":
            return self.dtype_in(torch, tensor.dtype), shape
        if not shape or shape[-1] % 2:
            raise SafetensorError(
                f"torch holds F4 in pairs, so the last axis of {shape} must be even"
            )
        return self.dtype_in(torch, "float4_e2m1fn_x2"), [*shape[:-1], shape[-1] // 2]

    def _empty(self, tensor: Lazy | Tensor) -> torch.Tensor:
        dtype, shape = self._layout(tensor)
        return torch.empty(shape, dtype=dtype, device=str(self.device))

    def wrap(self, tensor: Tensor) -> Any:
        dtype, shape = self._layout(tensor)
        if tensor.nbytes == 0:
            return self._empty(tensor)
        if tensor.device != "cpu":
            return from_dlpack(tensor._bytes()).view(dtype).reshape(shape)
        if self.writable:
            flat = torch.frombuffer(tensor, dtype=dtype)
        else:
            # torch has no read-only tensors, and warns of what the caller has asked for.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                flat = torch.frombuffer(tensor, dtype=dtype)
        # Detached, it is no view, and so can be given to anything that a new tensor can.
        return flat.view(shape).detach().to(str(self.device))

    def select(self, tensor: Lazy, index: Any) -> Lazy:
        for step in numpy_steps(index, len(tensor.shape)):
            tensor = super().select(tensor, step)
        return tensor

    def nbytes(self, value: Any) -> int:
        return int(value.numel() * value.element_size())

    def load(self, tensors: list[Lazy]) -> list[Any]:
        if self.device.kind == "cuda":
            return self._load_cuda(tensors)
        # An older torch cannot take a Metal buffer, and gets a copy like any other device.
        if self.device.kind == "mps" and torch.__version__ >= "2.9":
            return [self.wrap(tensor) for tensor in _devices.exporter(self.device).read(tensors)]
        if self.device.kind == "meta":
            return [self._empty(tensor) for tensor in tensors]
        if self.device == _devices.CPU:
            return super().load(tensors)
        return self._load_and_move(tensors)

    def _load_and_move(self, tensors: list[Lazy]) -> list[Any]:
        """One at a time, so that the host never holds more."""
        return [Framework.load(self, [tensor])[0] for tensor in tensors]

    def _load_cuda(self, tensors: list[Lazy]) -> list[Any]:
        """Fills torch's own allocations: any other would bypass its caching allocator."""
        if getattr(torch.version, "hip", None):
            return self._load_and_move(tensors)
        exporter = _devices.exporter(self.device)
        results = [self._empty(tensor) for tensor in tensors]
        # Work that is still queued may be using the memory that the allocator has just reused.
        stream = torch.cuda.current_stream(self.device.number).cuda_stream
        exporter.fill(tensors, [result.data_ptr() for result in results], stream)
        return results

    @staticmethod
    def borrow(value: Any) -> Lazy:
        if value.layout != torch.strided:
            raise ValueError("a sparse tensor cannot be saved: call to_dense() on it first")
        if value.is_meta:
            raise MetaTensorError("a meta tensor has no data to save: load its values first")
        tensor = value.detach().resolve_conj().resolve_neg()
        _check_storage(tensor)
        if tensor.is_cuda and not getattr(torch.version, "hip", None):
            with torch.cuda.device(tensor.device):
                return Lazy.from_dlpack(tensor.contiguous())
        tensor, name, shape = tensor.cpu(), spelling(tensor.dtype), list(tensor.shape)
        if name.endswith("_x2"):
            packed = tensor.view(torch.uint8).contiguous()
            pairs = shape.pop() if shape else 1
            return Lazy.borrow(packed, packed.data_ptr(), "F4", [*shape, 2 * pairs])
        strides = [stride * tensor.element_size() for stride in tensor.stride()]
        return Lazy.borrow(tensor, tensor.data_ptr(), name, shape, strides)
