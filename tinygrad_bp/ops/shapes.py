"""Reshaping, transposing, broadcasting, joining and splitting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.arrays import Array, Shape, as_array
from ..core.op import op
from ..core.registry import implements
from ..core.tree import leaves
from ..core.value import Value
from .indexing import along


def operand(x: Any) -> Array:
    """`x` with a shape: a value as it is, anything else as an array."""
    return x if isinstance(x, Value) else as_array(x)


def hollow(shape: Shape) -> Array:
    """An array without memory, on which NumPy can work out shapes and check arguments."""
    return np.broadcast_to(False, shape)


@op(lambda g, out, x, shape: g.reshape(x.shape))
def reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


@op(lambda g, out, x, axes: g.transpose([axes.index(axis) for axis in range(len(axes))]))
def transpose(x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


@op(lambda g, out, x, shape: g, broadcasts=True)
def broadcast_to(x: Array, *, shape: Shape) -> Array:
    return np.broadcast_to(x, shape)


def _concatenate_rule(g: Array, out: Array, *parts: Array, axis: int) -> list[Array]:
    bounds = accumulate((part.shape[axis] for part in parts), initial=0)
    return [g[along(axis, slice(*span))] for span in pairwise(bounds)]


@op(_concatenate_rule, variadic=True)
def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@op(lambda g, out, *parts, axis: [g[along(axis, at)] for at in range(len(parts))], variadic=True)
def stack(*parts: Array, axis: int) -> Array:
    return np.stack(parts, axis)


@op(lambda g, out, x, shift, axis: np.roll(g, np.negative(shift).tolist(), axis))
def roll(x: Array, *, shift: Any, axis: Any) -> Array:
    return np.roll(x, shift, axis)


@implements(np.reshape)
def _reshape(
    a: Array, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None
) -> Array:
    shape = newshape if shape is None else shape
    shape = (shape,) if type(shape) is int or not np.iterable(shape) else tuple(shape)
    if order not in ("C", "F"):
        raise ValueError(f"a Value has no memory order: use order='C' or 'F', not {order!r}")
    return reshape(a, shape=shape) if order == "C" else reshape(a.T, shape=shape[::-1]).T


@implements(np.ravel)
def _ravel(a: Array, order: str = "C") -> Array:
    return _reshape(a, a.size, order)


@implements(np.transpose)
def _transpose(a: Array, axes: Any = None) -> Array:
    if axes is None:
        return transpose(a, axes=tuple(range(a.ndim - 1, -1, -1)))
    return transpose(a, axes=normalize_axis_tuple(axes, a.ndim))


@implements(np.broadcast_to)
def _broadcast_to(array: Array, shape: Any, subok: bool = False) -> Array:
    return broadcast_to(array, shape=hollow(shape).shape)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Array, subok: bool = False) -> tuple[Array, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(array, shape) for array in arrays)


@implements(np.roll)
def _roll(a: Array, shift: Any, axis: Any = None) -> Array:
    return roll(a, shift=shift, axis=axis)


def _implement_as_reshape(function: Callable[..., Any]) -> None:
    implements(function)(
        lambda a, *args, **kwargs: a.reshape(function(hollow(a.shape), *args, **kwargs).shape)
    )


def _implement_as_transpose(function: Callable[..., Any]) -> None:
    # On an array whose axis k has length k, the new shape spells out the permutation.
    implements(function)(
        lambda a, *args, **kwargs: a.transpose(
            function(hollow(tuple(range(a.ndim))), *args, **kwargs).shape
        )
    )


def _implement_at_least(function: Callable[..., Any]) -> None:
    @implements(function)
    def at_least(*arrays: Array) -> Any:
        results = [x.reshape(function(hollow(x.shape)).shape) for x in map(operand, arrays)]
        return results[0] if len(results) == 1 else tuple(results)


for _function in (np.squeeze, np.expand_dims):
    _implement_as_reshape(_function)
for _permutes in (np.moveaxis, np.swapaxes, np.rollaxis, np.matrix_transpose):
    _implement_as_transpose(_permutes)
for _widens in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _implement_at_least(_widens)


@implements(np.concatenate)
def _concatenate(arrays: Sequence[Array], axis: int | None = 0, *, dtype: Any = None) -> Array:
    parts = [operand(part).ravel() if axis is None else operand(part) for part in arrays]
    if not parts[0].ndim:
        raise ValueError("scalars cannot be concatenated; use np.stack")
    joined = concatenate(*parts, axis=normalize_axis_index(axis or 0, parts[0].ndim))
    return joined if dtype is None else joined.astype(dtype)


@implements(np.stack)
def _stack(arrays: Sequence[Array], axis: int = 0, *, dtype: Any = None) -> Array:
    parts = [operand(part) for part in arrays]
    joined = stack(*parts, axis=normalize_axis_index(axis, parts[0].ndim + 1))
    return joined if dtype is None else joined.astype(dtype)


@implements(np.hstack)
def _hstack(tup: Sequence[Array], *, dtype: Any = None) -> Array:
    parts = [np.atleast_1d(part) for part in tup]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Sequence[Array], *, dtype: Any = None) -> Array:
    return _concatenate([np.atleast_2d(part) for part in tup], 0, dtype=dtype)


@implements(np.dstack)
def _dstack(tup: Sequence[Array]) -> Array:
    return _concatenate([np.atleast_3d(part) for part in tup], 2)


@implements(np.column_stack)
def _column_stack(tup: Sequence[Array]) -> Array:
    return _concatenate([x if x.ndim > 1 else x.reshape(x.size, 1) for x in map(operand, tup)], 1)


@implements(np.block)
def _block(arrays: Any) -> Array:
    depth, first = 0, arrays
    while isinstance(first, list):
        depth, first = depth + 1, first[0]
    ndim = max(depth, *(operand(part).ndim for part in leaves(arrays)))

    def joined(part: Any, level: int) -> Array:
        if isinstance(part, list | tuple) != (level > 0) or isinstance(part, tuple):
            raise ValueError("np.block takes lists that are all nested to the same depth")
        if level:
            return _concatenate([joined(item, level - 1) for item in part], -level)
        x = operand(part)
        return x.reshape((1,) * (ndim - x.ndim) + x.shape)

    return joined(arrays, depth)


if hasattr(np, "unstack"):  # new in NumPy 2.1
    implements(np.unstack)(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))


@implements(np.append)
def _append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return _concatenate([arr, values], axis)


def _implement_split(function: Callable[..., Any]) -> None:
    @implements(function)
    def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
        axis = normalize_axis_index(axis, ary.ndim)
        pieces = function(np.arange(ary.shape[axis]), indices_or_sections)
        spans = [
            slice(int(piece[0]), int(piece[-1]) + 1) if piece.size else slice(0) for piece in pieces
        ]
        return [ary[along(axis, span)] for span in spans]


_implement_split(np.split)
_implement_split(np.array_split)
implements(np.vsplit)(lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 0))
implements(np.hsplit)(
    lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(1, ary.ndim - 1))
)
implements(np.dsplit)(lambda ary, indices_or_sections: np.split(ary, indices_or_sections, 2))


@implements(np.tile)
def _tile(A: Array, reps: Any) -> Array:
    reps = tuple(reps) if np.iterable(reps) else (reps,)
    reps, shape = (1,) * (A.ndim - len(reps)) + reps, (1,) * (len(reps) - A.ndim) + A.shape
    pairs = list(zip(reps, shape, strict=True))
    spaced = A.reshape([length for size in shape for length in (1, size)])
    tiled = np.broadcast_to(spaced, [length for pair in pairs for length in pair])
    return tiled.reshape([count * size for count, size in pairs])


@implements(np.flip)
def _flip(m: Array, axis: Any = None) -> Array:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if at in axes else None) for at in range(m.ndim))]


implements(np.flipud)(lambda m: _flip(m, 0))
implements(np.fliplr)(lambda m: _flip(m, 1))


@implements(np.pad)
def _pad(array: Array, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    copies = (
        mode in ("edge", "wrap", "reflect", "symmetric") and kwargs.get("reflect_type") != "odd"
    )
    if mode != "constant" and not copies:
        raise TypeError(
            "np.pad on a Value has the modes constant, edge, wrap, and even reflect and symmetric; "
            "build others with np.concatenate"
        )
    if unknown := kwargs.keys() - {"reflect_type" if copies else "constant_values"}:
        raise ValueError(f"np.pad in mode {mode!r} does not take {', '.join(unknown)}=")
    if isinstance(pad_width, dict):
        by_axis = {
            normalize_axis_index(axis, array.ndim): width for axis, width in pad_width.items()
        }
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    fills = np.broadcast_to(operand(kwargs.get("constant_values", 0)), (array.ndim, 2)).astype(
        array.dtype
    )
    for axis, widths in enumerate(np.broadcast_to(pad_width, (array.ndim, 2))):
        if copies:
            array = array[along(axis, np.pad(np.arange(array.shape[axis]), widths, mode))]  # type: ignore[call-overload]
        elif widths.any():
            before, after = (
                np.broadcast_to(
                    fills[axis, side], (*array.shape[:axis], width, *array.shape[axis + 1 :])
                )
                for side, width in enumerate(widths)
            )
            array = concatenate(before, array, after, axis=axis)
    return array
