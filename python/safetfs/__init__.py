"""Read and write safetensors checkpoints, from files or from a safetfs mount.

`import safetfs as safetensors` works: the names of safetensors 0.8 keep their signatures.
"""

import importlib
from types import ModuleType

from . import _importing
from ._checkpoint import Checkpoint
from ._diff import diff
from ._errors import CheckpointWarning, SafetensorError
from ._install import install, uninstall
from ._lazy_tensor import LazyTensor, concat, stack, zeros
from ._mount import mount
from ._native import Tensor, __version__
from ._open import _safe_open_handle, safe_open
from ._read import read
from ._serialize import TensorSpec, Writer, deserialize, serialize, serialize_file
from ._state_dict import StateDict, load_state_dict

__all__ = [
    "Checkpoint",
    "CheckpointWarning",
    "LazyTensor",
    "SafetensorError",
    "StateDict",
    "Tensor",
    "TensorSpec",
    "Writer",
    "__version__",
    "_safe_open_handle",
    "concat",
    "deserialize",
    "diff",
    "install",
    "load_state_dict",
    "mount",
    "read",
    "safe_open",
    "serialize",
    "serialize_file",
    "stack",
    "uninstall",
    "zeros",
]


def __getattr__(name: str) -> ModuleType:
    """Gives `safetfs.torch` and its siblings without importing any framework beforehand."""
    if name in ("flax", "mlx", "numpy", "paddle", "tensorflow", "torch"):
        with _importing.importing:
            return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
