"""Putting our functions in place of safetensors' own, for the libraries that import those."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from ._errors import SafetensorError
from ._frameworks.base import Framework
from ._open import safe_open
from ._sources import warn

_FUNCTIONS = ("load", "load_file", "load_model", "save", "save_file", "save_model")
#: Our module for each of theirs. Each imports a framework, so it is changed only once it is used.
_MODULES = {
    f"safetensors.{name}": f"{__package__}.{name}"
    for name in ("flax", "mlx", "numpy", "paddle", "tensorflow", "torch")
}
#: What safetensors had, by the module and the name.
_originals: dict[tuple[ModuleType, str], object] = {}


def _replace(theirs: ModuleType) -> None:
    ours: dict[str, object] = {"safe_open": safe_open}
    if theirs.__name__ in _MODULES:
        module = vars(importlib.import_module(_MODULES[theirs.__name__]))
        ours |= {name: module[name] for name in _FUNCTIONS if name in module}
    for name in ours.keys() & vars(theirs).keys():
        # A module that is imported later takes `safe_open` from the package, and so has ours.
        original = _originals.get((sys.modules["safetensors"], name), getattr(theirs, name))
        _originals[theirs, name] = original
        setattr(theirs, name, ours[name])


class _ReplacingLoader(Loader):
    def __init__(self, usual: Loader) -> None:
        self._usual = usual

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._usual
        self._usual.exec_module(module)
        _replace(module)


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            spec.loader = _ReplacingLoader(spec.loader)
        return spec


_FINDER = _Finder()
#: The modules that had taken our functions from safetfs itself, before `install`.
_earlier: set[str] = set()


def _holders(functions: Iterable[object], modules: Iterable[str]) -> list[str]:
    """Those of `modules` that have one of `functions` under a name of their own."""
    wanted, found = set(map(id, functions)), []
    for name in sorted(modules):
        module = sys.modules.get(name)
        if name.partition(".")[0] in ("safetensors", __package__):
            continue
        # Any usual way of looking at a lazy module would run it.
        if issubclass(type(module), ModuleType):
            values = list(object.__getattribute__(module, "__dict__").values())
            if not wanted.isdisjoint(map(id, values)):
                found.append(name)
    return found


def _replacements() -> list[object]:
    return [getattr(*place) for place in _originals]


def install() -> None:
    """Makes `safetensors` load and save through safetfs, in this process.

    Call it before importing transformers, diffusers or PEFT. It warns of any module that has
    already taken a function from safetensors, since that one goes on using it.
    """
    if _FINDER in sys.meta_path:
        return
    theirs = importlib.import_module("safetensors")
    # This stays after `uninstall`, as some modules keep our functions.
    SafetensorError.__bases__ = (theirs.SafetensorError,)
    Framework.maps_unaligned = True
    for name in ("safetensors", *_MODULES):
        if name in sys.modules:
            _replace(sys.modules[name])
    sys.meta_path.insert(0, _FINDER)
    _earlier.update(_holders(_replacements(), sys.modules))
    if late := ", ".join(_holders(_originals.values(), sys.modules)):
        warn(
            f"these modules have already imported functions of safetensors, and will go on using "
            f"them: {late}. Call safetfs.install() before importing them"
        )


def uninstall() -> None:
    """Gives `safetensors` its own functions back, and warns of any module that has taken ours."""
    if _FINDER not in sys.meta_path:
        return
    sys.meta_path.remove(_FINDER)
    Framework.maps_unaligned = False
    kept = ", ".join(_holders(_replacements(), sys.modules.keys() - _earlier))
    for (module, name), original in _originals.items():
        setattr(module, name, original)
    _originals.clear()
    _earlier.clear()
    if kept:
        warn(
            f"these modules have imported functions of safetfs, and will go on using them: {kept}. "
            "Start a new process to run them without safetfs"
        )
