"""Watch what a function reads from outside itself, since a trace takes it all as constant."""

from __future__ import annotations

import pickle
import random
import sys
from array import array as packed_array
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from operator import getitem, is_
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, Traced
from ..core.op import Op
from ..core.value import Value
from .source import Names

_PACKAGE = __name__.partition(".")[0]
_NEVER_USERS = frozenset({_PACKAGE, "numpy", *sys.stdlib_module_names})
_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_ANY_NAME = frozenset({"getattr", "vars", "globals", "__dict__", "attrgetter", "asdict"})
# Methods that run without being named.
_IMPLICIT = frozenset(
    {name for name in {*dir(float), *dir(list)} - {*dir(object)} if name.startswith("__")}
    | {"__call__", "__getattr__", "__matmul__", "__rmatmul__", "forward"}
)


class Fact(NamedTuple):
    """`read(holder, key)` gave `seen`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    seen: Any

    @property
    def place(self) -> Hashable:
        return self.read, id(self.holder), None if self.read is _has_length else self.key

    def holds(self) -> bool:
        try:
            now = self.read(self.holder, self.key)
        except (LookupError, AttributeError, ValueError):
            return False
        if now is self.seen:
            return True
        return type(now) is type(self.seen) and _is_number(now) and repr(now) == repr(self.seen)


def _is_number(item: Any) -> bool:
    return type(item) in _PLAIN or isinstance(item, np.generic)


def _has_length(holder: Any, length: int) -> bool:
    return len(holder) == length


def _has_items(holder: Any, items: _Kept) -> bool:
    return len(holder) == len(items.content) and all(map(is_, holder, items.content))


def _has_numbers(holder: Any, kept: _Kept) -> bool:
    array = np.ascontiguousarray(holder)
    shape, dtype, data = kept.content
    return bool((array.shape, array.dtype) == (shape, dtype) and data.startswith(array))  # memcmp


class _Kept:
    """An earlier copy of some content. All are equal, so that a fact's place is its holder."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kept)

    def __hash__(self) -> int:
        return 0


class Watch:
    """Facts about everything that `roots` reach: closures, globals, attributes and items.

    Of modules, classes and objects, only the attributes that some reached code names count.
    Installed libraries are taken not to change, and the numbers in a Value are a program's inputs.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.facts: list[Fact] = []
        self.reached: dict[int, Any] = {}
        self.generators: list[Any] = []
        self._names = set(_IMPLICIT)
        self._spaces: list[tuple[Any, set[str]]] = []
        self._pending = list(roots)
        # The package that defines a root is the user's program, even if it is installed.
        functions = [getattr(root, "func", root) for root in self._pending if callable(root)]
        self._own = {_top(getattr(function, "__module__", None)) for function in functions}
        self._own -= _NEVER_USERS
        while self._pending:
            while self._pending:
                item = self._pending.pop()
                if not _is_number(item) and id(item) not in self.reached:
                    self.reached[id(item)] = item
                    self._visit(item)
            self._visit_named()
        if "random" in self._names or id(random) in self.reached or id(np.random) in self.reached:
            self.generators += [getattr(x.random, "__self__", None) for x in (random, np.random)]
        self.ignore(())

    def ignore(self, places: Any) -> None:
        self.facts = [fact for fact in self.facts if fact.place not in places]
        self._unchanged: Callable[[], bool] | None = None

    def holds(self) -> bool:
        if self._unchanged is None:
            if not all(map(Fact.holds, self.facts)):
                return False  # so a watch that is out of date at once is never compiled
            self._unchanged = _compiled(self.facts)
        try:
            # An equal number may have taken the place of the one that was seen.
            return self._unchanged() or all(map(Fact.holds, self.facts))
        except (LookupError, AttributeError, ValueError):
            return False

    def changed(self) -> dict[Hashable, Any]:
        """The places that are no longer as they were."""
        return {fact.place: fact.holder for fact in self.facts if not fact.holds()}

    def random_state(self) -> bytes:
        return pickle.dumps(self.generators)

    def _note(self, read: Callable[[Any, Any], Any], holder: Any, key: Any) -> None:
        seen = read(holder, key)
        self.facts.append(Fact(read, holder, key, seen))
        self._pending.append(seen)

    def _visit(self, item: Any) -> None:
        if isinstance(item, Traced):
            return
        if isinstance(item, Value):
            self._note(getattr, item, "_tracked")
            self._spaces.append((vars(item), set()))
        elif isinstance(item, Op):
            if not item.builtin:
                self._pending += [item.forward, *item.rules]
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._pending += [item.__self__, item.__func__]
        elif isinstance(item, BuiltinMethodType):
            self._pending.append(item.__self__)
        elif isinstance(item, partial):
            self._pending += [item.func, item.args, item.keywords]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, staticmethod | classmethod):
            self._pending.append(item.__func__)
        elif isinstance(item, ModuleType | type):
            if self._is_users(item.__name__ if isinstance(item, ModuleType) else item.__module__):
                self._spaces.append((vars(item), set()))
                self._pending += getattr(item, "__bases__", ())
        elif type(item) in (np.random.Generator, np.random.RandomState, random.Random):
            self.generators.append(item)
        elif isinstance(item, list | tuple | set | frozenset | deque | dict | MappingProxyType):
            self._visit_container(item)
        elif hasattr(type(item), "__array__") or isinstance(item, bytearray | packed_array):
            self._visit_array(item)
        else:
            self._visit_object(item)

    def _is_users(self, module: str) -> bool:
        return _top(module) in self._own or not _is_library(module)

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            if not repr(cell).endswith("empty>"):
                self._note(getattr, cell, "cell_contents")
        if self._is_users(function.__globals__.get("__name__", "")):
            names = set(_names_in(function.__code__))
            self._names |= names
            scope = function.__globals__
            for name in sorted(names & scope.keys()):
                self._note(getitem, scope, name)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._note(getattr, function, name)
            self._spaces.append((vars(function), set()))
            self._pending += [sys.modules.get(name) for name in names]  # for an import inside it

    def _visit_container(self, container: Any) -> None:
        if isinstance(container, dict | MappingProxyType):
            self._note(_has_length, container, len(container))
            for key in container:
                self._note(getitem, container, key)
        if not isinstance(container, tuple | frozenset) and type(container) is not dict:
            self._note(_has_items, container, _Kept(list(container)))
        self._pending += container

    def _visit_array(self, item: Any) -> None:
        if hasattr(type(item), "columns"):  # a table is read by name
            self._note(getattr, item, "columns")
        array: Array = np.ascontiguousarray(item)
        if array.dtype.kind in "fiubc":
            self._note(_has_numbers, item, _Kept((array.shape, array.dtype, array.tobytes())))
        else:
            self._note(_has_text, item, _Kept(repr(array.tolist())))

    def _visit_object(self, item: Any) -> None:
        kind = type(item)
        self._pending += [kind, getattr(item, "__wrapped__", None)]
        if kind.__module__.startswith(f"{_PACKAGE}.compiler"):
            return
        fields = getattr(item, "__dict__", None)
        if any(base.__module__.partition(".")[0] == _PACKAGE for base in kind.__mro__):
            self._pending.append(fields)  # a module or an optimizer, which may read all of itself
        elif hasattr(kind, "__getitem__") and not self._is_users(kind.__module__):
            self._pending.append(fields)  # a library's container, whose code we do not read
        elif fields is not None:
            self._spaces.append((fields, set()))
            self._note(_has_length, fields, len(fields))  # a new attribute can hide a default
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType) and hasattr(item, name):
                    self._note(getattr, item, name)

    def _visit_named(self) -> None:
        everything = not self._names.isdisjoint(_ANY_NAME)
        for space, done in self._spaces:
            for name in list(space):
                wanted = name in self._names or (everything and not name.startswith("__"))
                if wanted and name not in done:
                    done.add(name)
                    self._note(getitem, space, name)


def _compiled(facts: Iterable[Fact]) -> Callable[[], bool]:
    """One expression that is true if all facts hold. Every compiled call evaluates it."""
    names, terms = Names(), ["True"]
    for read, holder, key, seen in facts:
        name = names.bind(holder, "holder")
        if read is _has_length:
            terms.append(f"len({name}) == {key}")
        elif read is _has_items and type(holder) is list and len(key.content) <= 16:
            terms.append(f"len({name}) == {len(key.content)}")
            terms += [
                f"{name}[{at}] is {names.bind(x, 'seen')}" for at, x in enumerate(key.content)
            ]
        elif read is getattr and key in ("_tracked", "cell_contents"):
            terms.append(f"{name}.{key} is {names.bind(seen, 'seen')}")
        else:
            keyed = names.bind(key, "key")
            found = (
                f"{name}[{keyed}]" if read is getitem else f"{names.bind(read)}({name}, {keyed})"
            )
            terms.append(f"{found} is {names.bind(seen, 'seen')}")
    return names.define([f"def _unchanged(): return {' and '.join(terms)}"], "_unchanged")


def _has_text(holder: Any, kept: _Kept) -> bool:
    return bool(repr(np.ascontiguousarray(holder).tolist()) == kept.content)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _top(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_library(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = "site-packages" in path or "dist-packages" in path
    return _top(module) in _NEVER_USERS or (installed and module != "__main__")
