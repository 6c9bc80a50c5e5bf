"""Indexing, and the functions that pick or reorder elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.arrays import Array, Shape, as_array
from ..core.modes import current_mode
from ..core.op import op
from ..core.registry import implements
from ..core.value import Value, is_tracked, plain

# Index arrays are inputs of the op, so that they are copied and traced like any other.
# The rest of the key is a fixed parameter, with this mark where each array goes.
ARRAY = "array"
Key = tuple[Any, ...]


def along(axis: int, index: Any) -> Key:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def _filled(key: Key, arrays: Sequence[Array]) -> Key:
    if not arrays:
        return key
    remaining = iter(arrays)
    return tuple(next(remaining) if isinstance(part, str) else part for part in key)


def _getitem_rule(g: Array, out: Array, x: Array, *arrays: Array, key: Key) -> list[Array]:
    return [scatter(g, *arrays, key=key, shape=x.shape)]


@op(_getitem_rule, variadic=True)
def getitem(x: Array, *arrays: Array, key: Key) -> Array:
    return x[_filled(key, arrays)]


@op(lambda g, out, x, *arrays, key, shape: [getitem(g, *arrays, key=key)], variadic=True)
def scatter(x: Array, *arrays: Array, key: Key, shape: Shape) -> Array:
    """Zeros of `shape`, with `x` added at the indexed places: the transpose of `getitem`."""
    out = np.zeros_like(x, shape=shape, order="C")
    if any(array.dtype != bool for array in arrays):  # a place may be named twice
        np.add.at(out, _filled(key, arrays), x)
    else:
        out[_filled(key, arrays)] = x
    return out


def add_at(total: Array, g: Array, *arrays: Array, key: Key) -> None:
    """Add `g` to the indexed places of `total`, which is contiguous."""
    if not arrays:
        total[key] += g
    elif key == (ARRAY,) and arrays[0].dtype != bool and total.ndim > 1 and total.size:
        # A lookup of whole rows. np.add.at is several times faster on one axis.
        width = total.size // len(total)
        places = arrays[0].astype(np.intp).reshape(-1, 1) * width + np.arange(width)
        np.add.at(total.reshape(-1), places.ravel(), g.ravel())
    else:
        np.add.at(total, _filled(key, arrays), g)


def _pull_reads(total: Array, reads: Sequence[tuple[Value, Array]]) -> Array:
    """`total` plus the gradient of each read of one array, in time linear in what was read."""
    x = reads[0][0]._saved[0]
    gs = [g for _, g in reads]
    if current_mode().trace is None and not any(isinstance(g, Value) for g in (total, *gs)):
        total = np.zeros(x.shape, x.dtype) if total is None else np.array(total, order="C")
        for node, g in reads:
            add_at(total, g, *node._saved[1:], **node._params)
        return total
    # Nothing may be written in place, so many small reads become one scatter.
    if len(reads) * x.size > 8 * (x.size + sum(g.size for g in gs)):
        numbered = np.arange(x.size).reshape(x.shape)
        places = [getitem(numbered, *node._saved[1:], **node._params).ravel() for node, _ in reads]
        joined = np.concatenate([g.ravel() for g in gs])
        flat = scatter(joined, np.concatenate(places), key=(ARRAY,), shape=(x.size,))
        parts = [flat.reshape(x.shape)]
    else:
        parts = [scatter(g, *node._saved[1:], **node._params, shape=x.shape) for node, g in reads]
    return sum(parts[1:], parts[0] if total is None else total + parts[0])


getitem.pull_reads = _pull_reads
_PLAIN_BOUNDS = {int, type(None)}


def _indices(index: Any) -> Array:
    if is_tracked(index):
        raise TypeError(
            "an index cannot take a gradient: use an integer array, such as v.data.astype(int), "
            "or np.take(array, indices) to look values up"
        )
    array = as_array(plain(index))
    if not array.size and isinstance(index, list | tuple | range):
        return array.astype(np.intp)
    if array.dtype.kind == "f":
        raise TypeError(f"an index must be integer or boolean, not {array.dtype}")
    return array


@implements(np.ndarray.__getitem__)
def _getitem(x: Array, index: Any) -> Array:
    key: list[Any] = []
    arrays = []
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) is slice:
            bounds = (part.start, part.stop, part.step)
            if not _PLAIN_BOUNDS.issuperset(map(type, bounds)):
                part = slice(*(x if x is None else operator.index(plain(x)) for x in bounds))
            key.append(part)
        elif isinstance(part, (int, np.integer)) or part is None or part is ...:
            key.append(part)
        else:
            key.append(ARRAY)
            arrays.append(_indices(part))
    if isinstance(x, Value):
        return getitem.apply((x, *arrays), {"key": tuple(key)})
    return getitem(x, *arrays, key=tuple(key))


@implements(np.take)
def _take(
    a: Array, indices: Any, axis: int | None = None, out: None = None, mode: str = "raise"
) -> Array:
    if out is not None or mode not in ("raise", "wrap", "clip"):
        raise TypeError("np.take on a Value takes no out=, and the modes raise, wrap and clip")
    a = np.ravel(a) if axis is None or not np.ndim(a) else a
    axis = normalize_axis_index(axis or 0, np.ndim(a))
    indices, size = _indices(indices).astype(np.intp), np.shape(a)[axis]
    if mode != "raise":
        indices = indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)
    return _getitem(a, along(axis, indices))


@implements(np.take_along_axis)
def _take_along_axis(arr: Array, indices: Any, axis: int | None = -1) -> Array:
    arr = np.ravel(arr) if axis is None else arr
    indices = _indices(indices)
    if indices.ndim != arr.ndim or indices.dtype == bool:
        raise ValueError("np.take_along_axis needs integer indices with as many axes as the array")
    key = list(np.indices(arr.shape, sparse=True))
    key[normalize_axis_index(axis or 0, arr.ndim)] = indices
    return _getitem(arr, tuple(key))


@implements(np.sort)
def _sort(
    a: Array, axis: int | None = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Array:
    return _take_along_axis(a, np.argsort(a, axis, kind="stable"), axis)


@implements(np.repeat)
def _repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    a = np.ravel(a) if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    if type(repeats) is int:
        before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
        spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, repeats, *after))
        return spread.reshape((*before, size * repeats, *after))
    return _getitem(a, along(axis, np.repeat(np.arange(a.shape[axis]), plain(repeats))))


@implements(np.diagonal)
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(a.shape[-2] - row, a.shape[-1] - column))
    return a[..., steps + row, steps + column]


@implements(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"np.diag takes a vector or a matrix, not shape {v.shape}")
    steps, size = np.arange(len(v)), len(v) + abs(k)
    return scatter(v, steps + max(-k, 0), steps + max(k, 0), key=(ARRAY, ARRAY), shape=(size, size))


@implements(np.tril)
def _tril(m: Array, k: int = 0) -> Array:
    return np.where(np.tri(*m.shape[-2:], k=k, dtype=bool), m, 0)  # type: ignore[call-overload]


@implements(np.triu)
def _triu(m: Array, k: int = 0) -> Array:
    return np.where(np.tri(*m.shape[-2:], k=k - 1, dtype=bool), 0, m)  # type: ignore[call-overload]
