"""Sorting the arguments of a check into what is varied and what is held constant."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.arrays import as_array
from ..core.modes import no_grad
from ..core.op import Op
from ..core.tree import is_numbers, tree_map
from ..core.value import Value, plain
from .report import Row


class Arguments:
    """The arguments for `f`, with a value in place of each array that is to be checked."""

    def __init__(self, f: Callable[..., Any], inputs: Sequence[Any], wrt: Any, by_hand: bool):
        self.f, self.by_hand = f, by_hand
        self.names: dict[Value, str] = {}  # of the values to check
        self.positions: dict[Value, int] = {}
        self.skipped: list[Row] = []
        self.integers: set[Value] = set()  # written without a point, so perhaps counts or labels
        self.given, self.args = wrt is None, list(inputs)
        if wrt is not None:
            for position, (name, item) in enumerate(_named(wrt, "")):
                if not isinstance(item, Value) or item._op is not None:
                    raise TypeError(
                        "wrt takes a module, or the leaf values that f uses; "
                        "pass arrays as arguments of f instead"
                    )
                self._add(item, name or "wrt", position)
            self.checked = _rebuilt(wrt)
        else:
            self._vary_inputs(_parameter_names(f, len(inputs)))
            self.checked = self.args
        if not self.names:
            raise ValueError(
                "nothing to check: give inputs, as in gradcheck(f, x), or parameters that are "
                "not frozen, as in gradcheck(lambda: cost(net(x), y), wrt=net)"
            )

    def _add(self, value: Value, name: str, position: int) -> None:
        if not value.requires_grad:
            self.skipped.append(Row.unmeasured(name, value.shape, "skipped", "frozen"))
        elif value not in self.names:
            taken = name in self.names.values()
            self.names[value] = f"{name} ({len(self.names)})" if taken else name
            self.positions[value] = position

    def _vary_inputs(self, names: Sequence[str]) -> None:
        f, given = self.f, list(self.args)
        ruled = [
            at
            for at in range(len(given))
            if not isinstance(f, Op) or f.variadic or f.rules[at : at + 1] != (None,)
        ]
        for at in ruled:
            self.args[at] = tree_map(lambda x: _varied(x, "f"), given[at], is_numbers)
        # NumPy's integers are labels or indices. Python's are varied wherever f allows it.
        floats = any(isinstance(x, Value) for _, x in _named(self.args, ""))
        for at in ruled:
            kinds = "iu" if not floats or not _has_arrays(given[at]) else ""
            before = self.args[at]
            self.args[at] = tree_map(lambda x: _varied(x, kinds), before, is_numbers)  # noqa: B023
            added = _values(self.args[at]) - _values(before)
            if added and not self._runs():
                self.args[at] = before
            elif floats:
                self.integers |= added
        if not _values(self.args):
            self.call(f)  # if f cannot run at all, its own error says more than ours
        for at, (name, arg) in enumerate(zip(names, self.args, strict=True)):
            for path, item in _named(arg, name):
                if isinstance(item, Value) and at in ruled:
                    self._add(item, path, at)
                elif isinstance(item, np.ndarray | int | list):
                    why = "integers" if at in ruled else "no rule"
                    self.skipped.append(Row.unmeasured(path, np.shape(item), "skipped", why))

    def _runs(self) -> bool:
        try:
            with no_grad():
                self.call(self.f)
        except (TypeError, ValueError, LookupError):
            return False
        return True

    def call(self, function: Callable[..., Any]) -> Any:
        """Call `function` on the arguments, in copies that it is free to change."""

        def own(x: Any) -> Any:
            x = plain(x) if self.by_hand else x
            return x.copy() if isinstance(x, np.ndarray) and (self.given or self.by_hand) else x

        return function(*tree_map(own, self.args))


def _varied(x: Any, kinds: str) -> Any:
    """`x` as a leaf value, if it holds numbers of one of these `kinds`."""
    if isinstance(x, Value):
        return x if x._op is None else Value(x._read())
    if isinstance(x, int | float | complex | list) or hasattr(x, "__array__"):
        kind = np.asarray(x).dtype.kind
        if kind in kinds or kind == "c":
            return Value(as_array(x))
    return x


def _has_arrays(tree: Any) -> bool:
    return any(isinstance(x, np.ndarray | np.integer) for _, x in _named(tree, ""))


def _values(tree: Any) -> set[Value]:
    return {x for _, x in _named(tree, "") if isinstance(x, Value)}


def _rebuilt(wrt: Any) -> list[Any]:
    return [item for _, item in _named(wrt, "")]


def _named(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a nest, or the parameters of a module, each with a name."""
    if hasattr(tree, "named_parameters"):
        for name, item in tree.named_parameters():
            yield f"{path}.{name}" if path else name, item
    elif isinstance(tree, dict):
        for key, item in tree.items():
            yield from _named(item, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, list | tuple) and not is_numbers(tree):
        for at, item in enumerate(tree):
            yield from _named(item, getattr(item, "name", None) or f"{path or 'wrt'}[{at}]")
    else:
        yield path or getattr(tree, "name", None) or "", tree


def _parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(f, "forward", f)).parameters.values()
    except (ValueError, TypeError):  # some compiled functions have no signature
        return [f"input {at}" for at in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input {at}" for at in range(len(names), count))][:count]
