"""Watch what a function reads from outside itself, since a trace takes it all as constant."""

from __future__ import annotations

import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from operator import getitem, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, Traced
from ..core.op import Op
from ..core.value import Value

_PACKAGE = __name__.partition(".")[0]
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_ANY_NAME = frozenset({"getattr", "vars", "globals", "__dict__", "attrgetter", "asdict"})


class Fact(NamedTuple):
    """`read(holder, key)` gave `seen`."""

    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    seen: Any

    @property
    def place(self) -> Hashable:
        return self.read, id(self.holder), self.key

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
    return array.shape == shape and array.dtype == dtype and data.startswith(array)  # a memcmp


def _lacks(holder: Any, key: str) -> bool:
    return key not in holder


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
        self._names = {"__call__", "forward", "__getitem__", "__iter__", "__getattr__"}
        self._spaces: list[tuple[Any, set[str]]] = []
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                item = self._pending.pop()
                if not _is_number(item) and id(item) not in self.reached:
                    self.reached[id(item)] = item
                    self._visit(item)
            self._visit_named()
        self.ignore(())

    def ignore(self, places: Any) -> None:
        self.facts = [fact for fact in self.facts if fact.place not in places]
        self._columns = [
            (read, *zip(*(fact[1:] for fact in self.facts if fact.read is read), strict=True))
            for read in dict.fromkeys(fact.read for fact in self.facts)
        ]

    def holds(self) -> bool:
        try:
            for read, holders, keys, seen in self._columns:
                if not all(map(is_, map(read, holders, keys), seen)):
                    return all(map(Fact.holds, self.facts))
        except (LookupError, AttributeError, ValueError):
            return False
        return True

    def changed(self) -> dict[Hashable, Any]:
        """The places that are no longer as they were."""
        return {fact.place: fact.holder for fact in self.facts if not fact.holds()}

    def random_state(self) -> list[Any]:
        return [
            x.getstate()
            if isinstance(x, random.Random)
            else repr(getattr(x, "bit_generator", x).state)
            for x in self.generators
        ]

    def _note(self, read: Callable[[Any, Any], Any], holder: Any, key: Any) -> None:
        seen = read(holder, key)
        self.facts.append(Fact(read, holder, key, seen))
        self._pending.append(seen)

    def _visit(self, item: Any) -> None:
        if isinstance(item, Traced):
            return
        if isinstance(item, Value):
            self._note(getattr, item, "_tracked")
        elif isinstance(item, Op):
            if not item.builtin:
                self._pending += [item.forward, *item.rules]
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._pending += [item.__self__, item.__func__]
        elif isinstance(item, partial):
            self._pending += [item.func, item.args, item.keywords]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, staticmethod | classmethod):
            self._pending.append(item.__func__)
        elif isinstance(item, ModuleType | type):
            if not _is_library(item.__name__ if isinstance(item, ModuleType) else item.__module__):
                self._spaces.append((vars(item), set()))
                self._pending += getattr(item, "__bases__", ())
        elif isinstance(item, np.random.Generator) or type(item) is random.Random:
            self.generators.append(item)
        elif isinstance(item, list | tuple | set | frozenset | deque | dict):
            self._visit_container(item)
        elif hasattr(type(item), "__array__"):
            self._visit_array(item)
        else:
            self._visit_object(item)

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            if not repr(cell).endswith("empty>"):
                self._note(getattr, cell, "cell_contents")
        if not _is_library(function.__globals__.get("__name__", "")):
            names = set(_names_in(function.__code__))
            self._names |= names
            scope = function.__globals__
            for name in sorted(names & scope.keys()):
                self._note(getitem, scope, name)
            self._pending += [function.__defaults__, function.__kwdefaults__]
            self._pending += [sys.modules.get(name) for name in names]  # for an import inside it

    def _visit_container(self, container: Any) -> None:
        if isinstance(container, dict):
            self._note(_has_length, container, len(container)) if container else None
            for key in container:
                self._note(getitem, container, key)
        if not isinstance(container, tuple | frozenset) and not (
            container and type(container) is dict
        ):
            self._note(_has_items, container, _Kept(list(container)))
        self._pending += container

    def _visit_array(self, item: Any) -> None:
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
        elif fields is not None:
            self._spaces.append((fields, set()))
            for name in dir(kind) if not _is_library(kind.__module__) else ():
                if name not in fields and _is_number(getattr(kind, name, ())) and name[:2] != "__":
                    self._note(_lacks, fields, name)  # it would hide the class's default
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


def _has_text(holder: Any, kept: _Kept) -> bool:
    return bool(repr(np.ascontiguousarray(holder).tolist()) == kept.content)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    if top == _PACKAGE or top in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return top != "__main__" and path.startswith(_INSTALLED)
