"""Pickling a checkpoint or a tensor as the steps that made it."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

from . import _native
from ._native import Lazy, Source

Value = TypeVar("Value", Source, Lazy)


class Picklable(Generic[Value]):
    """A checkpoint or a tensor, or else its saved plan.

    A plan is replayed on first use, since a process pool loses a task that fails to unpickle.
    `base` is the checkpoint that a tensor is from, which one pickle of many tensors then has once.
    `functions` are those that the plan maps with.
    """

    def __init__(
        self,
        value: Value | bytes,
        base: "Picklable[Source] | None" = None,
        functions: Sequence[Any] = (),
    ) -> None:
        self._functions = functions
        self._value: Value | bytes = value
        self.base = base

    def get(self) -> Value:
        value = self._value
        if isinstance(value, bytes):
            value = self._value = cast(
                Value, _native.replay_plan(value, self._base_source(), self._functions)
            )
        return value

    def _base_source(self) -> Source | None:
        return None if self.base is None else self.base.get()

    def __reduce__(self) -> tuple[Any, ...]:
        value = self._value
        if isinstance(value, bytes):
            return Picklable, (value, self.base, self._functions)
        saved, functions = _native.save_plan(value, self._base_source(), keeps_secrets=False)
        return Picklable, (saved, self.base, functions)

    def __deepcopy__(self, memo: object) -> "Picklable[Value]":
        return self
