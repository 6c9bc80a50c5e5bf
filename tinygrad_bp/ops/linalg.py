"""np.linalg, on single matrices and on stacks of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, floating, surely_none
from ..core.op import op
from ..core.registry import implements
from ..core.value import Axes, plain
from .indexing import ARRAY, scatter
from .reductions import axes_of, kept_shape, product_of_others, root, sum_of_squares
from .shapes import operand


@op(
    lambda g, out, a, b: -np.linalg.solve(a.mT, g) @ out.mT,
    lambda g, out, a, b: np.linalg.solve(a.mT, g),
    broadcasts=True,
)
def solve(a: Array, b: Array) -> Array:
    return np.linalg.solve(a, b)


@implements(np.linalg.solve)
def _solve(a: Array, b: Array) -> Array:
    a, b = operand(a), operand(b)
    return solve(a, b[:, None])[..., 0] if b.ndim == 1 else solve(a, b)


op(lambda g, out, a: -out.mT @ g @ out.mT, numpy=np.linalg.inv)(np.linalg.inv)


# The derivatives of det are polynomials, so they exist at singular matrices too. Written with
# the singular values, they need no inverse.


def _rotated(a: Array) -> tuple[Array, Array, Array, Array]:
    finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)  # svd refuses anything else
    u, values, vt = np.linalg.svd(np.where(finite, a, 0))
    sign = np.sign(np.linalg.det(u @ vt))[..., None, None]
    return np.where(finite, sign, np.nan), u, values, vt


def _times_hessian(g: Array, out: Array, a: Array, *_: Array) -> Array:
    return cofactors_change(a, g)


def _cofactors(a: Array, det: Array = None) -> Array:
    if type(a) is np.ndarray:  # with real numbers at hand, try the inverse: it is much cheaper
        with np.errstate(all="ignore"):
            det = (np.linalg.det(a) if det is None else det)[..., None, None]
            if (np.isfinite(det) & (abs(det) > np.finfo(det.dtype).tiny)).all():
                found = det * np.linalg.inv(a).mT
                if np.isfinite(found).all():
                    return found
    sign, u, values, vt = _rotated(a)
    return sign * (u * product_of_others(values)[..., None, :]) @ vt


def _det_rule(g: Array, out: Array, a: Array) -> Array:
    return g[..., None, None] * (_cofactors(a, out) if type(a) is np.ndarray else cofactors(a))


cofactors = op(_times_hessian, name="cofactors")(_cofactors)  # the gradient of det
op(_det_rule, numpy=np.linalg.det)(np.linalg.det)


def _third_derivative(g: Array, out: Array, a: Array, change: Array) -> Array:
    # Each cofactor is itself a determinant, of a matrix one row smaller.
    size = a.shape[-1]
    if size < 3:
        return np.zeros(a.shape, a.dtype)
    steps = np.arange(size)
    others = np.array([np.delete(steps, at) for at in steps])
    rows, columns = others[:, None, :, None], others[None, :, None, :]
    weights = (g * (-1.0) ** (steps[:, None] + steps))[..., None, None]
    minors = weights * cofactors_change(a[..., rows, columns], change[..., rows, columns])
    return scatter(minors, rows, columns, key=(..., ARRAY, ARRAY), shape=a.shape)


@op(_third_derivative, _times_hessian)
def cofactors_change(a: Array, change: Array) -> Array:
    """The Hessian of det, applied to `change`."""
    sign, u, values, vt = _rotated(a)
    eye = np.eye(a.shape[-1], dtype=bool)
    without_both = np.where(eye, 0, product_of_others(np.where(eye, 1, values[..., None, :])))
    turned = u.mT @ change @ vt.mT
    diagonal = without_both @ np.diagonal(turned, 0, -2, -1)[..., None]
    return sign * u @ (eye * diagonal - without_both * turned.mT) @ vt


def _slogdet_rule(g: Array, out: Array, a: Array) -> Array:
    singular = np.isinf(out)[1, ..., None, None]
    if surely_none(singular):
        return g[1, ..., None, None] * np.linalg.inv(a).mT
    # A singular matrix has no slope, but must not make inv refuse the rest of its stack.
    inverse = np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a))
    return g[1, ..., None, None] * np.where(singular, np.nan, inverse.mT)


@op(_slogdet_rule)
def slogdet(a: Array) -> Array:
    """Signs and logarithms in one array, since one factorization gives both."""
    return np.stack(np.linalg.slogdet(a))


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@implements(np.linalg.slogdet)
def _slogdet(a: Array) -> SlogdetResult:
    both = slogdet(a)
    return SlogdetResult(plain(both)[0].copy(), both[1])


def _cholesky_rule(g: Array, out: Array, a: Array) -> Array:
    size = a.shape[-1]
    lower = (np.tri(size) - np.eye(size) / 2).astype(a.dtype)
    inner = np.linalg.solve(out.mT, np.linalg.solve(out.mT, (out.mT @ g * lower).mT).mT)
    return (inner + inner.mT) * lower  # NumPy reads the lower triangle alone


cholesky = op(_cholesky_rule)(np.linalg.cholesky)


@implements(np.linalg.cholesky)
def _cholesky(a: Array, *, upper: bool = False) -> Array:
    return cholesky(a.mT).mT if upper else cholesky(a)


def _singular_values_rule(g: Array, out: Array, a: Array) -> Array:
    u, _, vt = np.linalg.svd(a, full_matrices=False)
    # Equal values share their gradient, and zeros have none, as in max and abs.
    ties = (out[..., None] == out[..., None, :]) & (out != 0)[..., None]
    shared = (ties * g[..., None, :]).sum(axis=-1) / np.maximum(ties.sum(axis=-1), 1)
    return (u * shared[..., None, :]) @ vt


@op(_singular_values_rule)
def singular_values(a: Array) -> Array:
    return np.linalg.svd(a, compute_uv=False)


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    x = floating(x)
    axes = axes_of(x.ndim, axis)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError(f"np.linalg.norm works over one axis or two, not {len(axes)}")
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2), ("f", 2)):
        total = sum_of_squares(x, axis=axis if axis is None else axes)
        return root(total.reshape(kept_shape(x.shape, axes)) if keepdims else total)
    if len(axes) == 1:
        norm = _vector_norm(abs(x), ord, axes[0])
    elif ord in (2, -2, "nuc"):
        values = singular_values(np.moveaxis(x, axes, (-2, -1)))
        norm = _vector_norm(values, 1 if ord == "nuc" else ord * np.inf, -1)
    elif ord in (1, -1, np.inf, -np.inf):
        sums = abs(np.moveaxis(x, axes, (-2, -1))).sum(axis=-2 if abs(ord) == 1 else -1)
        norm = _vector_norm(sums, ord * np.inf, -1)
    else:
        raise ValueError(f"{ord!r} is not the order of a matrix norm")
    return norm.reshape(kept_shape(x.shape, axes)) if keepdims else norm


def _vector_norm(sizes: Array, ord: Any, axis: int) -> Array:
    if isinstance(ord, str):
        raise ValueError(f"{ord!r} is not the order of a vector norm")
    if ord == np.inf:
        return sizes.max(axis=axis) if sizes.shape[axis] else sizes.sum(axis=axis)
    if ord == -np.inf:
        return sizes.min(axis=axis)
    if ord in (0, 1):
        return (sizes if ord else (sizes != 0).astype(sizes.dtype)).sum(axis=axis)
    total = (sizes ** float(ord)).sum(axis=axis)
    flat = (total == 0) & (ord > 0)
    return np.where(flat, 0, (total + flat) ** (1 / float(ord)))
