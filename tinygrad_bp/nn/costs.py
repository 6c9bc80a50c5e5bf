"""Costs. The first axis counts the samples, and each sample's outputs are summed."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array, floating, require
from ..core.op import op
from ..core.value import Value, is_tracked, plain, wrap
from ..ops.activations import log_softmax, sigmoid, softmax
from .labels import label_mask


@op(
    lambda g, out, a, y, scale: (a - y) * (g * (2 * scale)),
    lambda g, out, a, y, scale: (y - a) * (g * (2 * scale)),
)
def squared_error(a: Array, y: Array, *, scale: float) -> Array:
    error = a - y
    return (error * error).sum() * scale


def _off_zero(x: Array) -> Array:
    """`x` kept from 0, with its slope: an output of exactly 0 or 1 is still pushed back."""
    floor = float(np.finfo(x.dtype).tiny) ** 0.5  # its reciprocal, the slope, leaves room to spare
    return x + (x < floor).astype(x.dtype) * floor


@op(
    lambda g, out, a, y, scale: ((1 - y) / _off_zero(1 - a) - y / _off_zero(a)) * (g * scale),
    lambda g, out, a, y, scale: (np.log(_off_zero(1 - a)) - np.log(_off_zero(a))) * (g * scale),
)
def binary_surprise(a: Array, y: Array, *, scale: float) -> Array:
    return (y * np.log(_off_zero(a)) + (1 - y) * np.log(_off_zero(1 - a))).sum() * -scale


@op(
    lambda g, out, z, y, scale: (sigmoid(z) - y) * (g * scale),
    lambda g, out, z, y, scale: z * (g * -scale),
)
def logistic_error(z: Array, y: Array, *, scale: float) -> Array:
    return ((np.maximum(z, 0) - y * z) + np.log1p(np.exp(-np.abs(z)))).sum() * scale


def _surprise_by_logits(
    g: Array, out: Array, z: Array, y: Array, *, one_hot: bool, scale: float
) -> Array:
    expected = softmax(z) if one_hot else softmax(z) * y.sum(axis=-1, keepdims=True)
    return (expected - y) * (g * scale)


@op(_surprise_by_logits, lambda g, out, z, y, one_hot, scale: log_softmax(z) * (g * -scale))
def surprise(z: Array, y: Array, *, one_hot: bool, scale: float) -> Array:
    logs: Array = log_softmax(z)
    # A class may be ruled out with a logit of -inf, and 0 * -inf must not be NaN.
    return (np.where(y != 0, logs, 0) * y).sum() * -scale


def quadratic_cost(a: Any, y: Any, reduction: str = "mean") -> Value:
    """½ Σ (a - y)² for each sample; their "mean" or their "sum". The first axis counts samples."""
    a, y = _matched(a, y)
    return squared_error.apply((a, y), {"scale": 0.5 * _share(reduction, y.shape[:1])})


def mse_loss(a: Any, y: Any, reduction: str = "mean") -> Value:
    """(a - y)², as its "mean" or "sum" over all elements: PyTorch's scale."""
    a, y = _matched(a, y)
    return squared_error.apply((a, y), {"scale": _share(reduction, y.shape)})


def binary_cross_entropy(a: Any, y: Any, reduction: str = "mean") -> Value:
    """-Σ y log a + (1 - y) log(1 - a) for each sample, on probabilities `a`.

    It stays finite at a = 0 and a = 1. `sigmoid_cross_entropy` is exact where this saturates.
    """
    a, y = _matched(a, y)
    _require_probabilities(
        a, "binary_cross_entropy takes probabilities; for logits use sigmoid_cross_entropy"
    )
    _require_probabilities(y, "the targets of a cross-entropy must lie in [0, 1]")
    return binary_surprise.apply((a, y), {"scale": _share(reduction, a.shape[:1])})


def sigmoid_cross_entropy(z: Any, y: Any, reduction: str = "mean") -> Value:
    """`binary_cross_entropy(sigmoid(z), y)`, computed exactly from the logits `z`."""
    _warn_if_squashed(z, "sigmoid_cross_entropy")
    z, y = _matched(z, y)
    _require_probabilities(y, "the targets of a cross-entropy must lie in [0, 1]")
    return logistic_error.apply((z, y), {"scale": _share(reduction, z.shape[:1])})


def softmax_cross_entropy(z: Any, y: Any, reduction: str = "mean") -> Value:
    """-Σ y log softmax(z) for each row of logits. `y` is labels, or rows of probabilities."""
    _warn_if_squashed(z, "softmax_cross_entropy")
    z, y = _prediction(z), _target(y)
    if z.shape[-1:] in ((), (1,)):
        raise ValueError(
            f"softmax needs two classes or more, got logits of shape {z.shape}; "
            "for one output use sigmoid_cross_entropy"
        )
    labelled = y.shape == z.shape[:-1]
    if labelled:
        if is_tracked(y):
            raise TypeError("labels carry no gradient; pass them as a plain array")
        y = label_mask(plain(y), z.shape[-1]).astype(z.dtype)
    elif y.shape == z.shape:
        z, y = _matched(z, y)
        _require_probabilities(y, "targets must be labels, or rows of probabilities in [0, 1]")
    else:
        raise ValueError(
            f"logits of shape {z.shape} need labels of shape {z.shape[:-1]} or probabilities of "
            f"shape {z.shape}, got {y.shape}"
        )
    scale = _share(reduction, z.shape[:-1][:1])
    return surprise.apply((z, y), {"one_hot": labelled, "scale": scale})


COSTS = (
    quadratic_cost,
    mse_loss,
    binary_cross_entropy,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
)


def _prediction(a: Any) -> Value:
    if isinstance(a, Value) and a.dtype.kind == "f":
        return a
    return wrap(floating(as_array(plain(a), copy=True)))


def _target(y: Any) -> Array:
    return y if isinstance(y, Value) else as_array(y)


def _matched(a: Any, y: Any) -> tuple[Value, Array]:
    a, y = _prediction(a), _target(y)
    if a.shape != y.shape:
        advice = "reshape one of them"
        if a.shape == (*y.shape, 1):
            advice = 'make the targets a column, as y[:, None] or table[["name"]] does'
        elif a.shape[:-1] == y.shape:
            advice = "turn labels into rows with nn.one_hot"
        raise ValueError(f"the outputs have shape {a.shape} but the targets {y.shape}; {advice}")
    return a, y if y.dtype == a.dtype else y.astype(a.dtype)


def _share(reduction: str, counted: tuple[int, ...]) -> float:
    if reduction == "sum":
        return 1.0
    if reduction != "mean":
        raise ValueError(f'reduction must be "mean" or "sum", got {reduction!r}')
    if 0 in counted:
        raise ValueError("an empty batch has no mean cost")
    return 1 / math.prod(counted)


def _require_probabilities(x: Array, message: str) -> None:
    x = plain(x)
    require(np.count_nonzero((x < 0) | (x > 1)) == 0, message)


def _warn_if_squashed(z: Any, cost: str) -> None:
    if isinstance(z, Value) and z._op in (sigmoid, softmax):
        warnings.warn(
            f"{cost} takes logits, but got the output of a {z._op.name}; "
            "build the network with output=None",
            stacklevel=3,
        )
