"""Ops that NumPy lacks. All stay finite and silent at extreme inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.arrays import Array, floating, surely_none
from ..core.op import op
from ..core.value import Axes
from .reductions import restore_axes

# As arrays, NumPy need not convert them each time.
_ONE = {np.dtype(kind): np.array(1, kind) for kind in (np.float32, np.float64)}


def _sigmoid_rule(g: Array, out: Array, x: Array) -> Array:
    if type(g) is not np.ndarray or type(out) is not np.ndarray or out.dtype not in _ONE:
        return g * (out * (1 - out))
    slope = _ONE[out.dtype] - out
    slope *= out
    slope *= g
    return slope


@op(_sigmoid_rule)
@np.errstate(over="ignore", under="ignore")  # either way the quotient is right
def sigmoid(x: Array) -> Array:
    """The logistic function, 1 / (1 + exp(-x))."""
    if type(x) is not np.ndarray or x.dtype not in _ONE:
        return 1 / (1 + np.exp(-floating(x)))
    one, e = _ONE[x.dtype], -x
    np.exp(e, e)
    e += one
    return np.divide(one, e, e)


@op(lambda g, out, x: g * (x > 0))
def relu(x: Array) -> Array:
    """max(x, 0), with slope 0 at 0."""
    return x if type(x) is np.float64 and x > 0 else np.maximum(x, 0)


@op(lambda g, out, x: g * sigmoid(x))
def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    x = floating(x)
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@op(lambda g, out, x: g * sigmoid(-x))
def log_sigmoid(x: Array) -> Array:
    """log(sigmoid(x))."""
    return -softplus(-floating(x))


for _activation in (sigmoid, relu, softplus, log_sigmoid):
    _activation.elementwise = True


def _shifted(x: Array, axis: Axes) -> Array:
    x = floating(x)
    return x - x.max(axis=axis, keepdims=True) if x.size else x


@op(lambda g, out, x, axis=-1: out * (g - (g * out).sum(axis=axis, keepdims=True)))
def softmax(x: Array, *, axis: Axes = -1) -> Array:
    """exp(x), scaled to sum to one along `axis`."""
    e = np.exp(_shifted(x, axis))
    return e / e.sum(axis=axis, keepdims=True)


@op(lambda g, out, x, axis=-1: g - softmax(x, axis=axis) * g.sum(axis=axis, keepdims=True))
def log_softmax(x: Array, *, axis: Axes = -1) -> Array:
    """log(softmax(x))."""
    shifted = _shifted(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def _logsumexp_rule(
    g: Array, out: Array, x: Array, axis: Axes = None, keepdims: bool = False
) -> Any:
    if not surely_none(infinite := np.isinf(out)):  # equal infinities share, as ties do in max
        ties = np.where(x == restore_axes(out, x.shape, axis), 0, -np.inf).astype(x.dtype)
        x = np.where(restore_axes(infinite, x.shape, axis), ties, x)
    return restore_axes(g, x.shape, axis) * softmax(x, axis=axis)


@op(_logsumexp_rule)
def logsumexp(x: Array, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """log(sum(exp(x))) over `axis`, by default over everything."""
    x = floating(x)
    peak = x.max(axis=axis, keepdims=True) if x.size else x.sum(axis=axis, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.exp(x - peak).sum(axis=axis, keepdims=keepdims)
    empty = total == 0
    return np.where(empty, -np.inf, np.log(total + empty)) + peak.reshape(total.shape)
