"""The kind of node that each NumPy call becomes.

A function here gets the graph, the real result of the call and the call's arguments. It returns
None for a form that it does not cover, and the call is then recorded as it stands.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..core.arrays import Array, Traced
from ..ops.indexing import ARRAY, add_at
from .graph import BOOL, Graph, Node


def node_of(graph: Graph, x: Any, dtype: np.dtype[Any] | None = None) -> Node:
    if isinstance(x, Traced):
        node: Node = x.node  # type: ignore[attr-defined]
        return node if dtype is None else graph.cast(node, dtype)
    return graph.const(x, dtype)


def ufunc_call(
    ufunc: np.ufunc, graph: Graph, out: Array, *args: Any, **options: Any
) -> Node | None:
    if options or ufunc.nout > 1 or ufunc.signature:
        return _matmul(graph, out, *args) if ufunc is np.matmul and not options else None
    plain = [getattr(x, "concrete", x) for x in args]
    given = [type(x) if type(x) in (int, float) else np.asarray(x).dtype for x in plain]
    *dtypes, result = ufunc.resolve_dtypes((*given, None))
    if result != out.dtype or any(dtype.kind not in "fiub" for dtype in dtypes):
        return None
    try:
        nodes = [node_of(graph, x, dtype) for x, dtype in zip(args, dtypes, strict=True)]
    except OverflowError:  # NumPy can compare an int8 with 1000
        return None
    return graph.map(ufunc, *nodes, dtype=result)


def _matmul(graph: Graph, out: Array, a: Any, b: Any, *options: Any, **named: Any) -> Node | None:
    if options or named or out.dtype.kind != "f" or not np.ndim(a) or np.ndim(b) not in (1, 2):
        return None
    left, right = node_of(graph, a, out.dtype), node_of(graph, b, out.dtype)
    if len(left.shape) > 2:
        left = graph.reshape(left, (int(np.prod(left.shape[:-1])), left.shape[-1]))
    return graph.reshape(graph.matmul(left, right), out.shape)


def _reduce(
    ufunc: np.ufunc, graph: Graph, out: Array, a: Any, axis: Any = None, *options: Any, **named: Any
) -> Node | None:
    if options or named.keys() - {"keepdims"} or not np.ndim(a):
        return None
    x = node_of(graph, a, out.dtype)
    ndim = len(x.shape)
    axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
    return graph.reduce(ufunc, x, axes, out.shape)


def _count_nonzero(graph: Graph, out: Array, a: Any, *args: Any, **named: Any) -> Node | None:
    return _reduce(np.add, graph, out, a != 0 if a.dtype != BOOL else a, *args, **named)


def _where(graph: Graph, out: Array, condition: Any, x: Any, y: Any) -> Node:
    choices = [graph.cast(node_of(graph, choice), out.dtype) for choice in (x, y)]
    return graph.map(np.where, node_of(graph, condition, BOOL), *choices)


def _reshape(
    graph: Graph, out: Array, a: Any, shape: Any = None, order: str = "C", **_: Any
) -> Node | None:
    return graph.reshape(a.node, out.shape) if order == "C" else None


def _transpose(graph: Graph, out: Array, a: Any, axes: Any = None) -> Node:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return graph.transpose(a.node, order)


def _join(
    stacks: bool, graph: Graph, out: Array, arrays: Sequence[Any], axis: Any = 0, **_: Any
) -> Node | None:
    if axis is None:
        return None
    axis = operator.index(axis) % out.ndim
    parts = [node_of(graph, part, out.dtype) for part in arrays]
    if stacks:
        parts = [graph.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return graph.add("concatenate", parts, axis, out.shape, out.dtype)


def _basic_key(index: Any, shape: Sequence[int]) -> tuple[Any, ...] | None:
    """`index` with an int or a range for each axis, or None if it holds arrays."""
    parts = list(index) if isinstance(index, tuple) else [index]
    bounds = [x for p in parts for x in ((p.start, p.stop, p.step) if type(p) is slice else (p,))]
    if not all(
        x is None or x is ... or type(x) is int or isinstance(x, np.integer) for x in bounds
    ):
        return None
    if ... not in parts:
        parts.append(...)
    at, named = parts.index(...), sum(part is not None for part in parts) - 1
    parts[at : at + 1] = [slice(None)] * (len(shape) - named)
    sizes = iter(shape)
    key = [None if part is None else range(next(sizes))[part] for part in parts]
    return tuple(range(0) if part == range(0) else part for part in key)


def _getitem(graph: Graph, out: Array, x: Any, index: Any) -> Node | None:
    key = _basic_key(index, x.shape)
    if key is not None:
        return graph.add("slice", (x.node,), key, out.shape, out.dtype)
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) == 1 and isinstance(parts[0], Traced | np.ndarray):
        return _take(graph, out, x, parts[0], 0) if parts[0].dtype != BOOL else None  # type: ignore[union-attr]
    return None


def _take(
    graph: Graph, out: Array, a: Any, indices: Any, axis: Any = None, *options: Any, **named: Any
) -> Node | None:
    if options or named or not np.ndim(a) or not (axis == 0 or (axis is None and np.ndim(a) == 1)):
        return None
    args = (node_of(graph, a), node_of(graph, indices, np.dtype(np.intp)))
    return graph.add("gather", args, None, out.shape, out.dtype)


def updated(x: Array, index: Any, part: Array) -> Array:
    """A copy of `x`, with `part` assigned to `index`."""
    x = np.array(x, order="C")
    x[index] = part
    return x


def _update(graph: Graph, out: Array, x: Any, index: Any, part: Any) -> Node | None:
    key = _basic_key(index, x.shape)
    if key is None or np.ndim(part) > out[index].ndim:
        return None
    args = (x.node, graph.broadcast(node_of(graph, part, out.dtype), out[index].shape))
    return graph.add("update", args, key, out.shape, out.dtype)


def written(function: Callable[..., Any], target: Array, *args: Any, **kwargs: Any) -> Array:
    """A copy of `target`, after `function` has written into it."""
    target = np.array(target, order="C")
    function(target, *args, **kwargs)
    return target


def scattered(x: Array, indices: Array, parts: Array) -> Array:
    """A copy of `x`, with each of `parts` added to the row that its index names."""
    return written(add_at, x, parts, indices, key=(ARRAY,))


def _scatter(
    graph: Graph,
    out: Array,
    function: Any,
    x: Any,
    index: Any = None,
    parts: Any = None,
    *_: Any,
    **__: Any,
) -> Node | None:
    rows = index[0] if isinstance(index, tuple) and len(index) == 1 else index
    if function != np.add.at or not all(isinstance(a, Traced | np.ndarray) for a in (rows, parts)):
        return None
    if rows.dtype == BOOL or out.dtype.kind != "f" or parts.dtype != out.dtype:
        return None
    stretched = graph.broadcast(node_of(graph, parts), rows.shape + out.shape[1:])
    args = (x.node, node_of(graph, rows, np.dtype(np.intp)), stretched)
    return graph.add("scatter", args, None, out.shape, out.dtype)


REDUCTIONS: dict[Any, np.ufunc] = {
    np.sum: np.add, np.prod: np.multiply, np.max: np.maximum, np.amax: np.maximum,
    np.min: np.minimum, np.amin: np.minimum, np.any: np.logical_or, np.all: np.logical_and,
}  # fmt: skip

LOWERINGS: dict[Any, Callable[..., Node | None]] = {
    **{function: partial(_reduce, ufunc) for function, ufunc in REDUCTIONS.items()},
    np.count_nonzero: _count_nonzero,
    np.where: _where,
    np.dot: _matmul,
    np.reshape: _reshape,
    np.transpose: _transpose,
    np.broadcast_to: lambda graph, out, array, *_, **__: graph.broadcast(array.node, out.shape),
    np.concatenate: partial(_join, False),
    np.stack: partial(_join, True),
    np.take: _take,
    operator.getitem: _getitem,
    updated: _update,
    written: _scatter,
}

# The ops for these are compositions of the calls above, and serve traced arrays as well.
COMPOSED = frozenset({
    np.mean, np.var, np.std, np.clip, np.diff, np.outer, np.inner, np.tensordot, np.einsum,
    np.squeeze, np.expand_dims, np.ravel, np.moveaxis, np.swapaxes, np.matrix_transpose, np.flip,
    np.hstack, np.vstack, np.column_stack, np.tile, np.pad, np.tril, np.triu, np.linalg.norm,
})  # fmt: skip
