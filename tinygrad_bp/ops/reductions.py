"""Sums, products, extremes and statistics along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.arrays import Array, Shape, floating, surely_none
from ..core.op import Op, op
from ..core.registry import implements
from ..core.value import Axes
from .indexing import along
from .shapes import operand


def axes_of(ndim: int, axis: Axes) -> tuple[int, ...]:
    if type(axis) is int:
        return (normalize_axis_index(axis, ndim),)
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([1 if at in axes else size for at, size in enumerate(shape)])


def restore_axes(reduced: Array, shape: Shape, axis: Axes) -> Array:
    """`reduced`, with the axes that a reduction of `shape` took away put back at length 1."""
    if not reduced.shape or reduced.ndim == len(shape):
        return reduced
    return reduced.reshape(kept_shape(shape, axes_of(len(shape), axis)))


def _sum_rule(g: Array, out: Array, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    g = restore_axes(g, x.shape, axis)
    if type(x) is np.ndarray and x.size <= 1024 and type(g) in (np.ndarray, x.dtype.type):
        filled = np.empty(x.shape, x.dtype)  # for so few, quicker than setting up a view
        filled[...] = g
        return filled
    return np.broadcast_to(g, x.shape)


def _extreme_rule(
    g: Array, out: Array, x: Array, axis: Axes = None, keepdims: bool = False
) -> Array:
    hits = x == restore_axes(out, x.shape, axis)
    if not surely_none(np.isnan(out)):
        hits = hits | np.isnan(x)
    g = restore_axes(g, x.shape, axis)
    if type(hits) is not np.ndarray or np.count_nonzero(hits) > out.size:  # ties share
        g = g / hits.sum(axis=axis, keepdims=True).astype(x.dtype)
    return g * hits


def _shift(x: Array, by: int, axis: int, fill: float) -> Array:
    """`x` moved `by` places along `axis`, with `fill` in the places that it left."""
    size = x.shape[axis]
    filler = np.full((*x.shape[:axis], min(abs(by), size), *x.shape[axis + 1 :]), fill, x.dtype)
    if by > 0:
        return np.concatenate([filler, x[along(axis, slice(None, -by))]], axis)
    return np.concatenate([x[along(axis, slice(-by, None))], filler], axis)


def product_of_others(x: Array) -> Array:
    """For each element, the product of the rest of its row. No division, so zeros are exact."""
    last = x.ndim - 1
    before = np.cumprod(_shift(x, 1, last, 1), last)
    return before * np.cumprod(_shift(x[..., ::-1], 1, last, 1), last)[..., ::-1]


def _prod_rule(g: Array, out: Array, x: Array, axis: Axes = None, keepdims: bool = False) -> Array:
    if type(x) is np.ndarray and (np.isfinite(out) & (abs(out) >= np.finfo(x.dtype).tiny)).all():
        return restore_axes(g, x.shape, axis) * (restore_axes(out, x.shape, axis) / x)
    axes = axes_of(x.ndim, axis) if x.ndim else ()
    kept = x.ndim - len(axes)
    moved = np.moveaxis(x, axes, range(kept, x.ndim))
    others = product_of_others(moved.reshape((*moved.shape[:kept], math.prod(moved.shape[kept:]))))
    return restore_axes(g, x.shape, axis) * np.moveaxis(
        others.reshape(moved.shape), range(kept, x.ndim), axes
    )


def _cumprod_rule(g: Array, out: Array, x: Array, axis: int) -> Array:
    # Solve total[i] = g[i] + x[i + 1] * total[i + 1] by doubling the reach at each step.
    total, factor, reach = g, _shift(x, -1, axis, 0), 1
    while reach < x.shape[axis]:
        total = total + factor * _shift(total, -reach, axis, 0)
        factor, reach = factor * _shift(factor, -reach, axis, 0), 2 * reach
    return _shift(out, 1, axis, 1) * total


sum_ = op(_sum_rule, name="sum")(lambda x, **params: x.sum(**params))
prod = op(_prod_rule, name="prod")(lambda x, **params: x.prod(**params))
max_ = op(_extreme_rule, name="max")(lambda x, **params: x.max(**params))
min_ = op(_extreme_rule, name="min")(lambda x, **params: x.min(**params))
cumsum = op(lambda g, out, x, axis: np.flip(np.cumsum(np.flip(g, axis), axis), axis))(np.cumsum)
cumprod = op(_cumprod_rule)(np.cumprod)


@op(lambda g, out, x, axis: restore_axes(g * 2, x.shape, axis) * x)
def sum_of_squares(x: Array, *, axis: Axes) -> Array:
    if axis is None and type(x) is np.ndarray:
        return np.vdot(x, x)
    return (x * x).sum(axis=axis)


@op(lambda g, out, x: g * (out != 0) / (2 * out + (out == 0)))
def root(x: Array) -> Array:
    """The square root of a sum of squares, whose gradient is 0 at 0 by convention."""
    return np.sqrt(x)


root.elementwise, root.squared = True, lambda x: +x


def refuse(name: str, **arguments: Any) -> None:
    """Raise if any of these arguments of a NumPy function was given."""
    for key, given in arguments.items():
        if given is not None:
            raise TypeError(f"np.{name} does not take {key}= on a Value")


def _cast(a: Array, dtype: Any) -> Array:
    return a if dtype is None else a.astype(dtype)


def _reduce(
    reduction: Op,
    combine: Callable[..., Array],
    neutral: Any,
    a: Array,
    axis: Axes,
    keepdims: bool,
    initial: Any,
    where: Any,
) -> Array:
    if where is not True:
        a = np.where(np.broadcast_to(where, a.shape), a, neutral)
    if initial is not None and not a.size:
        return sum_(a, axis=axis, keepdims=keepdims) + initial
    result = reduction(a, axis=axis, keepdims=keepdims)
    return result if initial is None else combine(result, initial)


def _implement_arithmetic(function: Callable[..., Any], reduction: Op, combine: np.ufunc) -> None:
    @implements(function)
    def reduce(
        a: Array, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False,
        initial: Any = None, where: Any = True,
    ) -> Array:  # fmt: skip
        if dtype is out is initial is None and where is True:
            return reduction(a, axis=axis, keepdims=keepdims)
        refuse(reduction.name, out=out)
        return _reduce(
            reduction, combine, combine.identity, _cast(a, dtype), axis, keepdims, initial, where
        )


def _implement_extreme(
    functions: list[Callable[..., Any]], reduction: Op, combine: np.ufunc
) -> None:
    @implements(*functions)
    def reduce(
        a: Array, axis: Axes = None, out: None = None, keepdims: bool = False,
        initial: Any = None, where: Any = True,
    ) -> Array:  # fmt: skip
        refuse(reduction.name, out=out)
        if where is not True and initial is None:
            raise ValueError(f"np.{reduction.name} needs initial= to go with where=")
        neutral = -np.inf if combine is np.maximum else np.inf
        return _reduce(reduction, combine, neutral, a, axis, keepdims, initial, where)


def _implement_scan(function: Callable[..., Any], scan: Op) -> None:
    @implements(function)
    def accumulate(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
        refuse(scan.name, out=out)
        a = _cast(a.ravel() if axis is None or not a.ndim else a, dtype)
        return scan(a, axis=normalize_axis_index(axis or 0, a.ndim))


_implement_arithmetic(np.sum, sum_, np.add)
_implement_arithmetic(np.prod, prod, np.multiply)
_implement_extreme([np.max, np.amax], max_, np.maximum)
_implement_extreme([np.min, np.amin], min_, np.minimum)
_implement_scan(np.cumsum, cumsum)
_implement_scan(np.cumprod, cumprod)


def _count(a: Array, axis: Axes, keepdims: bool, where: Any) -> Array:
    if where is True:
        shape = a.shape
        return math.prod([shape[at] for at in axes_of(len(shape), axis)])
    return np.broadcast_to(where, a.shape).sum(axis=axis, keepdims=keepdims).astype(a.dtype)


@implements(np.mean)
def _mean(
    a: Array,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Array:
    refuse("mean", out=out)
    a = floating(_cast(a, dtype))
    if a.dtype == np.float16:  # its sum would overflow
        return _mean(a, axis, np.float32, None, keepdims, where=where).astype(np.float16)
    return _reduce(sum_, np.add, 0, a, axis, keepdims, None, where) / _count(
        a, axis, keepdims, where
    )


@implements(np.average)
def _average(
    a: Array, axis: Axes = None, weights: Array = None, returned: bool = False,
    *, keepdims: bool = False,
) -> Array:  # fmt: skip
    refuse("average", returned=returned or None)
    a = operand(a)
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    weights, axes = operand(weights), axes_of(a.ndim, axis)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[at] for at in axes):
            raise ValueError(f"weights of shape {weights.shape} do not fit {a.shape} along {axis}")
        spread = [size if at in axes else 1 for at, size in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(axes)).reshape(spread)
    return (a * weights).sum(axes, keepdims=keepdims) / weights.sum(axes, keepdims=keepdims)


@implements(np.var)
def _var(
    a: Array, axis: Axes = None, dtype: Any = None, out: None = None, ddof: float = 0,
    keepdims: bool = False, *, where: Any = True, mean: Array = None,
    correction: float | None = None,
) -> Array:  # fmt: skip
    refuse("var", out=out)
    a = floating(_cast(a, dtype))
    centred = a - (_mean(a, axis, keepdims=True, where=where) if mean is None else mean)
    ddof = ddof if correction is None else correction
    freedom = _count(a, axis, keepdims, where) - (
        ddof.item() if isinstance(ddof, np.generic) else ddof
    )
    axes = axes_of(a.ndim, axis)
    total = sum_of_squares(centred if where is True else np.where(where, centred, 0), axis=axes)
    total = total.reshape(kept_shape(a.shape, axes)) if keepdims else total
    return total / (freedom * (freedom > 0))


@implements(np.std)
def _std(*args: Any, **kwargs: Any) -> Array:
    return root(_var(*args, **kwargs))


@implements(np.diff)
def _diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None
) -> Array:
    if n < 0:
        raise ValueError(f"np.diff needs a non-negative order, got {n}")
    a = operand(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate(
            [part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis
        )
    for _ in range(n):
        a = a[along(axis, slice(1, None))] - a[along(axis, slice(None, -1))]
    return a


@implements(np.trace)
def _trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Array:
    refuse("trace", out=out)
    return np.sum(np.diagonal(a, offset, axis1, axis2), axis=-1, dtype=dtype)
