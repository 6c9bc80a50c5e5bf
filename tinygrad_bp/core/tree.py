"""Nested lists, tuples and dicts of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np

_NESTS = (list, tuple, dict)


def is_numbers(tree: Any) -> bool:
    """Whether `tree` is a list of plain numbers, or an even nest of such: one array."""
    return isinstance(tree, list) and bool(tree) and _shape_of_numbers(tree) is not None


def _shape_of_numbers(item: Any) -> tuple[int, ...] | None:
    if isinstance(item, Real | np.bool_):
        return ()
    if not isinstance(item, list) or not item:
        return None
    shapes = {_shape_of_numbers(entry) for entry in item}
    shape = shapes.pop()
    return None if shapes or shape is None else (len(item), *shape)


def tree_map(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """The same nest, with `function` applied to each leaf."""
    if not isinstance(tree, _NESTS) or (is_leaf and is_leaf(tree)):
        return function(tree)
    if isinstance(tree, dict):
        return {key: tree_map(function, item, is_leaf) for key, item in tree.items()}
    items = [tree_map(function, item, is_leaf) for item in tree]
    kind: Any = type(tree)
    return kind(*items) if hasattr(tree, "_fields") else kind(items)


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, in the order in which `tree_map` visits them."""
    if not isinstance(tree, _NESTS):
        return [tree]
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def rebuild(like: Any, new_leaves: Iterable[Any]) -> Any:
    """A nest shaped as `like` that holds `new_leaves`."""
    remaining = iter(new_leaves)
    return tree_map(lambda _: next(remaining), like)


def leaves_like(like: Any, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that stand where `like` has its leaves."""
    if isinstance(like, dict):
        if isinstance(tree, dict) and tree.keys() == like.keys():
            return [leaf for key in like for leaf in leaves_like(like[key], tree[key], what)]
    elif isinstance(like, list | tuple):
        if isinstance(tree, list | tuple) and len(tree) == len(like):
            return [
                leaf for pair in zip(like, tree, strict=True) for leaf in leaves_like(*pair, what)
            ]
    else:
        return [tree]
    raise ValueError(f"the {what} must be nested as {tree_map(lambda _: ..., like)}")
