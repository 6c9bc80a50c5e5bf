"""Pickling ops, whose rules are usually lambdas that pickle cannot store.

An op is stored as its global name, together with a function that returns its fields. pickle
stores that function by name as well. cloudpickle, which joblib uses, stores its contents when a
worker could not import it, which is the case for the ops of a script or a notebook.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import Any, Self

from .registry import BUILTIN

Fields = Callable[[], dict[str, Any]]


class PickledByName:
    """Base of `Op`: copies are the op itself, and pickles refer to it by name."""

    name: str
    forward: Callable[..., Any]
    rules: tuple[Callable[..., Any] | None, ...]
    _origin: tuple[str, str] | None = None  # in a worker: so that it comes home as the original

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if BUILTIN.get(self.name) is self:
            return _builtin, (self.name,)
        return _find, (type(self), *self._home()), self._fields

    def __setstate__(self, fields: Fields) -> None:
        if not vars(self):
            vars(self).update(fields())

    @cached_property
    def _fields(self) -> Fields:
        module, name = self._home()
        own = {**vars(self), "_origin": (module, name)}

        def fields() -> dict[str, Any]:
            return own

        fields.__module__, fields.__qualname__ = module, f"{name}._fields"
        return fields

    def _home(self) -> tuple[str, str]:
        """The module and the global name of the op."""
        likely = [f.__module__ for f in (self.forward, *self.rules) if inspect.isfunction(f)]
        for module in [*likely, "__main__"]:
            for name, item in getattr(sys.modules.get(module), "__dict__", {}).items():
                if item is self:
                    return module, name
        return self._origin or ("__main__", f"<locals>.{self.name}")


def _find(kind: type[PickledByName], module: str, name: str) -> PickledByName:
    with suppress(ImportError):
        if isinstance(found := getattr(import_module(module), name, None), kind):
            return found
    return object.__new__(kind)


def _builtin(name: str) -> PickledByName:
    return BUILTIN[name]
