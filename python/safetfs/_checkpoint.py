"""`Checkpoint`."""

import copy
import json
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from . import _frameworks, _native, _notebook
from ._errors import MissingTensorError
from ._executor import executor_of, spread
from ._globs import Globs, filter_of, listed
from ._lazy_tensor import LazyTensor, fixed
from ._mapping import Mapper
from ._mount import mount_plan
from ._native import Lazy, Source
from ._pickling import Picklable
from ._sources import (
    Allow,
    AnySource,
    Opening,
    StrPath,
    allowed,
    metadata_of,
    open_source,
    size_text,
    warn,
)
from ._state_dict import StateDict, state_dict_of


def _number(what: str, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise ValueError(f"{what} has to be a finite number, not {value}")
    return None if value is None else float(value)


def _operand(weight: float | None, name_filter: dict[str, list[str]]) -> dict[str, Any]:
    return {"weight": _number("a weight", weight), "filter": name_filter}


class Checkpoint(Mapping[str, LazyTensor]):
    """A checkpoint's tensors by name. It never changes: each edit gives a new one, and nothing is
    read until a tensor is converted or the checkpoint is saved or loaded. It pickles as its
    sources and its edits, with no credentials.

    Args:
        source: a file, an index, a model's folder, a list of files, a mount or an open file. With
            none, the checkpoint is empty.
        variant: which of a folder's weights to take, such as "fp16".
        anonymous: for a remote source, send no credentials and look for none.
        ranks: how many ranks saved it, if its files do not say.
    """

    def __init__(
        self,
        source: AnySource | None = None,
        *,
        variant: str | None = None,
        anonymous: bool = False,
        ranks: int | None = None,
    ) -> None:
        self._opening = Opening(variant, anonymous, ranks)
        opened = Source.empty() if source is None else open_source(source, self._opening)
        self._picklable = Picklable(opened.with_companions())

    @property
    def _source(self) -> Source:
        return self._picklable.get()

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[str]:
        return iter(self._source.names())

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._source

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self:
            raise MissingTensorError(self._source.explain_missing(str(name)))
        return LazyTensor(self._source.tensor(name), self._picklable)

    def get(self, name: str, default: Any = None) -> Any:
        # Mapping's own would look for similar names first.
        return self[name] if name in self else default  # noqa: SIM401

    # Mapping compares values, which here would take reading them. `safetfs.diff` does that.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of it."""
        return metadata_of(self._source) or {}

    @property
    def config(self) -> dict[str, Any]:
        """A copy of `config.json`, or {} if it has none. A pipeline has one by component."""
        configs = {name: json.loads(text) for name, text in self._source.configs()}
        return dict(configs.get("", configs))

    @property
    def nbytes(self) -> int:
        return self._source.nbytes

    def _edited(
        self, edit: dict[str, Any], inputs: Sequence[Source | Lazy | Mapper] = ()
    ) -> "Checkpoint":
        """`edit` is the JSON form of the Rust type `Edit`, and `inputs` are its operands."""
        source, warnings = _native.edit(self._source, json.dumps(edit, ensure_ascii=False), inputs)
        result = copy.copy(self)
        result._picklable = Picklable(source)
        for message in warnings:
            warn(message)
        return result

    def _opened(self, other: "StrPath | Checkpoint", role: str = "blend") -> Source:
        if isinstance(other, Checkpoint):
            return other._source
        return Source.operand(os.fsdecode(other), role, self._opening)

    def select(self, glob: Globs, *more: Globs) -> "Checkpoint":
        """Keeps the tensors that match any of the patterns, such as "layers.*.bias"."""
        if not (globs := listed(glob, *more)):
            raise ValueError("select() was given no pattern, and would keep nothing")
        return self._edited({"select": {"only": globs}})

    def drop(self, glob: Globs, *more: Globs) -> "Checkpoint":
        """Removes the tensors that match any of the patterns."""
        return self._edited({"select": {"except": listed(glob, *more)}})

    @overload
    def rename(self, pattern: str, new: str) -> "Checkpoint": ...
    @overload
    def rename(self, pattern: Callable[[str], str]) -> "Checkpoint": ...
    def rename(self, pattern: str | Callable[[str], str], new: str | None = None) -> "Checkpoint":
        r"""Replaces every match of a regular expression in each name. `\1` or `$1` is a group.
        Given a function instead, it gives each tensor the name that this makes of its old one."""
        if callable(pattern) != (new is None):
            raise TypeError("rename() takes a pattern and its replacement, or a function")
        if not callable(pattern):
            return self._edited({"rename": listed([pattern, new or ""])})
        names = {old: pattern(old) for old in self._source.renamable_names()}
        for old, name in names.items():
            if not isinstance(name, str):
                raise TypeError(f"the function gave {name!r} for {old!r}: return a name")
        return self._edited({"rename_each": names})

    def map(
        self,
        function: Callable[[str, Any], Any],
        *,
        only: Globs | None = None,
        exclude: Globs = (),
        framework: str = "np",
    ) -> "Checkpoint":
        """Replaces each tensor by `function(name, array)`, which keeps its shape and dtype. The
        function runs when the tensor is read, on one tensor at a time."""
        if not callable(function):
            raise TypeError(f"map() takes a function of a name and an array, not {function!r}")
        _frameworks.get(framework)
        if (names := filter_of(only, exclude)) is None:
            return self
        return self._edited({"map": names}, [Mapper(function, framework)])

    def cast(
        self, dtype: object, *, only: Globs | None = None, exclude: Globs = ()
    ) -> "Checkpoint":
        """Casts the floats, and updates `config.json`. It leaves alone the scales of quantized
        weights, and what the architecture keeps in F32 unless `only` matches that."""
        if (names := filter_of(only, exclude)) is None:
            return self
        return self._edited({"cast": {"dtype": _frameworks.spelling(dtype), "filter": names}})

    def dequantize(self, dtype: object) -> "Checkpoint":
        """Replaces each quantized weight and its scales by the plain weight, in this dtype."""
        return self._edited({"dequantize": _frameworks.spelling(dtype)})

    def quantize(
        self,
        scheme: str,
        *,
        only: Globs | None = None,
        exclude: Globs = (),
        imatrix: "StrPath | None" = None,
    ) -> "Checkpoint":
        """Quantizes the linear layers in a scheme such as "fp8", and updates `config.json`. A type
        such as "q4_k_m" makes the model a GGUF instead, to save as a `.gguf` file."""
        if (names := filter_of(only, exclude)) is None:
            return self
        source = self
        if imatrix is not None:
            opened = self._opened(imatrix, "imatrix")
            source = self._edited({"imatrix": _operand(None, {})}, [opened])
        return source._edited({"quantize": {"scheme": scheme, "filter": names}})

    def lora(
        self,
        adapter: "StrPath | Checkpoint",
        weight: float | None = None,
        *,
        alpha: float | None = None,
        only: Globs | None = None,
        exclude: Globs = (),
    ) -> "Checkpoint":
        """Merges a LoRA adapter, at this strength or else at 1, into the weights that it names.
        `alpha` is its `lora_alpha`, if it has no config."""
        if (names := filter_of(only, exclude)) is None:
            return self
        operand = _operand(weight, names) | {"alpha": _number("alpha", alpha)}
        return self._edited({"lora": operand}, [self._opened(adapter, "adapter")])

    def blend(
        self,
        others: "StrPath | Checkpoint | Iterable[StrPath | Checkpoint]",
        weights: float | Iterable[float] | None = None,
        *,
        method: str = "linear",
        density: float | Iterable[float] | None = None,
        seed: int | None = None,
        only: Globs | None = None,
        exclude: Globs = (),
    ) -> "Checkpoint":
        """Gives (1 - sum of weights) * this + each weight * its other; with none, the mean.

        Args:
            method: or "slerp", "ties", "dare-ties", "dare-linear" or "model-stock", with this
                checkpoint as the base.
            density: the share of the differences that TIES or DARE keeps, for all or for each.
            seed: decides which differences DARE keeps.
        """
        several = [others] if isinstance(others, str | os.PathLike | Checkpoint) else list(others)
        given: list[float | None] = [None] * len(several)
        if weights is not None:
            given = list(weights) if isinstance(weights, Iterable) else [weights]
        densities = list(density) if isinstance(density, Iterable) else [density] * len(several)
        for what, count in ("weights", len(given)), ("densities", len(densities)):
            if count != len(several):
                raise ValueError(f"blend() has {len(several)} checkpoints and {count} {what}")
        if (names := filter_of(only, exclude)) is None:
            return self
        operands = [
            _operand(weight, names) | {"density": _number("a density", share)}
            for weight, share in zip(given, densities, strict=True)
        ]
        seed = None if seed is None else operator.index(seed)
        blend = {"others": operands, "method": method, "seed": seed}
        return self._edited({"blend": blend}, [self._opened(each) for each in several])

    def like(self, model: "StrPath | Checkpoint") -> "Checkpoint":
        """Finds `model`'s tensors here, gives them its names and layout, and takes its config and
        tokenizer."""
        return self._edited({"like": _operand(None, {})}, [self._opened(model, "model")])

    def take(
        self, other: "StrPath | Checkpoint", *, only: Globs | None = None, exclude: Globs = ()
    ) -> "Checkpoint":
        """Adds the tensors that only `other` has. With `only`, it takes those that match instead,
        in place of any that are here."""
        if (names := filter_of(only, exclude)) is None:
            return self
        return self._edited({"take": _operand(None, names)}, [self._opened(other)])

    def layers(self, layers: str | Iterable[int], *, only: Globs | None = None) -> "Checkpoint":
        """Keeps these layers in this order, as in "0-7,12-29", renumbers them, and updates the
        config. `only` picks the stack, where a model has several."""
        if not isinstance(layers, str):
            layers = ",".join(str(operator.index(number)) for number in layers)
        if (names := filter_of(only, ())) is None:
            return self
        return self._edited({"layers": {"list": layers, "filter": names}})

    def experts(self, form: Literal["fused", "split"]) -> "Checkpoint":
        """Stacks a mixture's experts as transformers holds them, or stores tensors for each."""
        return self._edited({"experts": form})

    def with_config(self, config: Mapping[str, Any]) -> "Checkpoint":
        """Sets these keys of `config.json`, which can be dotted paths, and keeps the others. None
        removes a key, or makes it null where a loader would otherwise take a default."""
        settings = [
            (key, "nothing" if value is None else {"json": json.dumps(value, allow_nan=False)})
            for key, value in zip(listed(list(config)), config.values(), strict=True)
        ]
        return self._edited({"set_config": settings})

    def assign(self, tensors: Mapping[str, Any]) -> "Checkpoint":
        """Adds or replaces tensors. A `LazyTensor` stays unread, and any other value is copied."""
        names = listed(list(tensors))
        return self._edited({"assign": names}, [fixed(name, tensors[name]) for name in names])

    def with_metadata(self, metadata: Mapping[str, str | None]) -> "Checkpoint":
        """Sets these keys and keeps the others. The value None removes a key."""
        for key, value in metadata.items():
            if not isinstance(key, str) or not isinstance(value, str | None):
                raise TypeError(f"metadata holds only strings, not {key!r}: {value!r}")
        return self._edited({"set_metadata": list(metadata.items())})

    def save(
        self,
        out: StrPath,
        max_shard_size: int | str | None = None,
        *,
        force: bool = False,
        allow: Allow = (),
        executor: Executor | None = None,
    ) -> None:
        """Writes it as `safetfs convert` does, in constant memory.

        Args:
            out: a .safetensors or .gguf file, or a folder: local, or at s3://, az:// or hf://. It
                can be the source.
            max_shard_size: splits a folder into shards of at most this size, such as "5GB".
            force: allows another file than the source to be replaced, and any remote file or
                model.
            allow: "mismatch" or "non-finite", to write such a result all the same.
            executor: its workers write whole shards of a remote output, with their own credentials.
        """
        size = size_text(max_shard_size)
        path = os.fsdecode(out)
        share = (
            None if executor is None else partial(spread, executor_of(executor), self._picklable)
        )
        for message in _native.save(self._source, path, size, force, allowed(allow), share):
            warn(message)

    def mount(
        self, mount_point: StrPath | None = None, *, direct_io: bool = False, allow: Allow = ()
    ) -> AbstractContextManager[Path]:
        """Mounts it, read-only, for the length of a `with` block, and gives the mount's path."""
        return mount_plan(self._source, mount_point, direct_io, allow)

    def load(
        self, framework: str = "pt", device: object = "cpu", *, allow: Allow = ()
    ) -> StateDict:
        """Reads every tensor into memory of its own."""
        adapter = _frameworks.get(framework, device)
        return state_dict_of(adapter.load_all(self._source, allowed(allow)), adapter, self._source)

    def __repr__(self) -> str:
        return f"<safetfs.Checkpoint: {self._source.describe()}>"

    def _repr_html_(self) -> str:
        return _notebook.table(self._source)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)
