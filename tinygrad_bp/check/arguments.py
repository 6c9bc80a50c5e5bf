"""Sorting the arguments of a check into what is varied and what is held constant."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.modes import no_grad
from ..core.op import Op
from ..core.tree import is_numbers, leaves, leaves_like, tree_map
from ..core.value import Value, plain
from .report import Row


class Arguments:
    """The arguments for `f`, with a value in place of each array that is to be checked."""

    def __init__(self, f: Callable[..., Any], inputs: Sequence[Any], wrt: Any, by_hand: bool):
        self.f, self.args, self.by_hand = f, list(inputs), by_hand
        self.names: dict[Value, str] = {}  # of the values to check
        self.positions: dict[Value, int] = {}
        self.skipped: list[Row] = []
        self.integers: set[Value] = set()  # written without a point, so perhaps counts or labels
        self.checked = self._take_inputs() if wrt is None else self._take_parameters(wrt)
        if not self.names:
            raise ValueError(
                "nothing to check: give inputs, as in gradcheck(f, x), or parameters that are "
                "not frozen, as in gradcheck(lambda: cost(net(x), y), wrt=net)"
            )

    def call(self, function: Callable[..., Any] | None = None) -> Any:
        """Call `f`, or `function`, on copies of the arguments that it is free to change."""

        def own(x: Any) -> Any:
            x = plain(x) if self.by_hand else x
            return x.copy() if isinstance(x, np.ndarray) else x

        return (function or self.f)(*tree_map(own, self.args))

    def hand_gradients(self, grad: Callable[..., Any]) -> dict[Value, Array]:
        """What `grad` returns for each value under test."""
        returned = self.call(grad)
        if len(self.checked) == 1 and not _is_packed(returned, self.checked[0]):
            returned = [returned]
        if not isinstance(returned, list | tuple) or len(returned) != len(self.checked):
            raise ValueError(
                f"grad must return {len(self.checked)} gradients, one for each input "
                "(None for an input to leave out)"
            )
        gradients: dict[Value, Array] = {}
        for like, given in zip(self.checked, returned, strict=True):
            if given is not None and _values(like):
                parts = leaves_like(like, given, "result of grad")
                for value, part in zip(leaves(like), parts, strict=True):
                    if isinstance(value, Value) and value in self.names and part is not None:
                        gradients[value] = gradients.get(value, 0) + as_array(plain(part))
        if not gradients:
            raise ValueError("grad returned None: it must return one gradient for each input")
        return gradients

    def _add(self, value: Value, name: str, position: int) -> None:
        if not value.requires_grad:
            self.skipped.append(Row.unmeasured(name, value.shape, "skipped", "frozen"))
        elif value not in self.names:
            taken = name in self.names.values()
            self.names[value] = f"{name} ({position})" if taken else name
            self.positions[value] = position

    def _take_parameters(self, wrt: Any) -> list[Any]:
        named = list(_named(list(wrt) if isinstance(wrt, Iterator | set) else wrt, ""))
        for position, (name, item) in enumerate(named):
            if not isinstance(item, Value) or item._op is not None:
                raise TypeError(
                    "wrt takes a module, or leaf values that f uses; pass arrays as inputs of f"
                )
            self._add(item, name or item.name or "wrt", position)
        return [item for _, item in named]

    def _take_inputs(self) -> list[Any]:
        f, args = self.f, self.args
        rules = f.rules if isinstance(f, Op) else ()
        ruled = [at for at in range(len(args)) if rules[at : at + 1] != (None,)]
        for at in ruled:
            args[at] = _varied(args[at], "f")
        self._try_integers(ruled)
        for at, name in enumerate(_parameter_names(f, len(args))):
            for path, item in _named(args[at], name):
                if at in ruled and isinstance(item, Value):
                    self._add(item, path, at)
                elif isinstance(item, Value | np.ndarray | float | int | list):
                    why = "integers" if at in ruled else "no rule"
                    self.skipped.append(Row.unmeasured(path, np.shape(item), "skipped", why))
        return args

    def _try_integers(self, positions: Sequence[int]) -> None:
        """Vary the integers that f also takes as floats; but beside floats, arrays are labels."""
        has_floats, refusals = bool(_values(self.args)), []
        for at in positions:
            before = self.args[at]
            if has_floats and any(isinstance(x, np.ndarray | np.integer) for x in leaves(before)):
                continue
            self.args[at] = _varied(before, "iu")
            if added := _values(self.args[at]) - _values(before):
                try:
                    with no_grad():
                        self.call()
                    self.integers |= added if has_floats else set()
                except Exception as error:
                    self.args[at] = before
                    refusals.append(error)
        if refusals and not _values(self.args):
            raise refusals[0]


def _varied(tree: Any, kinds: str) -> Any:
    """`tree` with a leaf value for each array of one of these `kinds` of number."""

    def varied(x: Any) -> Any:
        if isinstance(x, Value):
            return x if x._op is None else Value(x._read())
        numeric = isinstance(x, int | float | complex | list) or hasattr(x, "__array__")
        return Value(x) if numeric and np.asarray(x).dtype.kind in kinds + "c" else x

    return tree_map(varied, tree, is_numbers)


def _is_packed(returned: Any, like: Any) -> bool:
    """Whether the gradient of a lone input came inside a list or tuple of one."""
    if not isinstance(returned, list | tuple) or len(returned) != 1:
        return False
    if isinstance(like, list | tuple) and len(like) == 1:
        return isinstance(returned[0], type(like))
    return not isinstance(like, Value) or np.shape(returned) != like.shape


def _values(tree: Any) -> set[Value]:
    return {x for _, x in _named(tree, "") if isinstance(x, Value)}


def _named(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a nest, or the parameters of a module, each with a name."""
    if isinstance(tree, dict) or hasattr(tree, "named_parameters"):
        for key, item in tree.items() if isinstance(tree, dict) else tree.named_parameters():
            yield from _named(item, f"{path}.{key}" if path else str(key))
    elif isinstance(tree, list | tuple) and not is_numbers(tree):
        for at, item in enumerate(tree):
            own = item.name if isinstance(item, Value) else None
            yield from _named(item, own or f"{path or 'wrt'}[{at}]")
    else:
        yield path, tree


def _parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(f, "forward", f)).parameters.values()
    except (ValueError, TypeError):  # some compiled functions have no signature
        return [f"input {at}" for at in range(count)]
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"input {at}" for at in range(len(names), count))][:count]
