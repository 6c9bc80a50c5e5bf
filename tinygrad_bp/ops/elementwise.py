"""Arithmetic, NumPy's differentiable ufuncs, and selection."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import NUMBERS, Array, as_array, surely_none
from ..core.op import Op, Rule, op
from ..core.registry import implements
from ..core.sweep import unchanged
from ..core.value import Value, plain
from .activations import sigmoid
from .reductions import refuse

LN2, LN10 = math.log(2), math.log(10)


def _ufunc(ufunc: np.ufunc, *rules: Rule | None, forward: Callable[..., Any] | None = None) -> Op:
    return op(*rules, broadcasts=True, numpy=ufunc)(forward or ufunc)


def nonzero(x: Array) -> Array:
    """`x`, with ones for its zeros: a divisor for a quotient that is 0 there by convention."""
    return x + (x == 0)


def _power_by_base(g: Array, out: Array, x: Array, y: Array) -> Array:
    if type(y) not in NUMBERS:
        y = y * out.dtype.type(1)  # or y - 1 could be rounded more coarsely than the result
        return g * y * (x + ((x == 0) & (y == 0))) ** (y - 1.0)  # x**0 is flat at 0 as well
    y = float(y)
    if y == 0:
        return np.zeros(g.shape, g.dtype)
    return g * y * (x if y == 2 else x ** (y - 1))


def _power_by_exponent(g: Array, out: Array, x: Array, y: Array) -> Array:
    return g * out * np.log(nonzero(x) * g.dtype.type(1))  # 0**y is flat


def _lead(out: Array, x: Array, y: Array) -> Array:
    """x - y, where equal infinities tie: log-probabilities of -inf are ordinary data."""
    if surely_none(infinite := np.isinf(out)):
        return x - y
    tied = infinite & (x == y)
    zero = np.zeros((), out.dtype)
    return np.where(tied, zero, x) - np.where(tied, zero, y)


def _share(g: Array, loses: Array, ties: Array) -> Array:
    return np.where(loses, 0, g if surely_none(ties) else np.where(ties, g * 0.5, g))


# On NumPy scalars an operator is several times faster than its ufunc.
_ufunc(np.add, unchanged, unchanged, forward=operator.add)
_ufunc(np.subtract, unchanged, lambda g, out, x, y: -g, forward=operator.sub)
_ufunc(np.multiply, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x, forward=operator.mul)
_ufunc(
    np.divide,
    lambda g, out, x, y: g / y,
    lambda g, out, x, y: -g * out / y,
    forward=operator.truediv,
)
_ufunc(np.negative, lambda g, out, x: -g, forward=operator.neg)
_ufunc(np.positive, lambda g, out, x: g)
_ufunc(np.conjugate, lambda g, out, x: g)
_ufunc(np.remainder, lambda g, out, x, y: g, lambda g, out, x, y: -g * np.rint((x - out) / y))
_ufunc(np.fmod, lambda g, out, x, y: g, lambda g, out, x, y: -g * np.rint((x - out) / y))

power = _ufunc(np.power, _power_by_base, _power_by_exponent, forward=operator.pow)
float_power = _ufunc(np.float_power, _power_by_base, _power_by_exponent)
_ufunc(np.square, lambda g, out, x: g * 2 * x)
_ufunc(np.reciprocal, lambda g, out, x: -g * out * out)
_ufunc(np.sqrt, lambda g, out, x: g / (2 * out))
_ufunc(np.cbrt, lambda g, out, x: g / (3 * out * out))
_ufunc(
    np.hypot,
    lambda g, out, x, y: g * (x / nonzero(out)),
    lambda g, out, x, y: g * (y / nonzero(out)),
)

exp = _ufunc(np.exp, lambda g, out, x: g * out)
exp2 = _ufunc(np.exp2, lambda g, out, x: g * out * LN2)
expm1 = _ufunc(np.expm1, lambda g, out, x: g * np.exp(x))
_ufunc(np.log, lambda g, out, x: g / x)
_ufunc(np.log2, lambda g, out, x: g / (x * LN2))
_ufunc(np.log10, lambda g, out, x: g / (x * LN10))
_ufunc(np.log1p, lambda g, out, x: g / (1 + x))
_ufunc(
    np.logaddexp,
    lambda g, out, x, y: g * sigmoid(_lead(out, x, y)),
    lambda g, out, x, y: g * sigmoid(_lead(out, y, x)),
)
_ufunc(
    np.logaddexp2,
    lambda g, out, x, y: g * sigmoid(_lead(out, x, y) * LN2),
    lambda g, out, x, y: g * sigmoid(_lead(out, y, x) * LN2),
)

_ufunc(np.sin, lambda g, out, x: g * np.cos(x))
_ufunc(np.cos, lambda g, out, x: -g * np.sin(x))
_ufunc(np.tan, lambda g, out, x: g * (1 + out * out))
_ufunc(np.arcsin, lambda g, out, x: g / np.sqrt((1 - x) * (1 + x)))
_ufunc(np.arccos, lambda g, out, x: -g / np.sqrt((1 - x) * (1 + x)))
_ufunc(np.arctan, lambda g, out, x: g / (1 + x * x))
_ufunc(
    np.arctan2,
    lambda g, out, y, x: g * (x / np.hypot(x, y)) / np.hypot(x, y),
    lambda g, out, y, x: -g * (y / np.hypot(x, y)) / np.hypot(x, y),
)
sinh = _ufunc(np.sinh, lambda g, out, x: g * np.cosh(x))
cosh = _ufunc(np.cosh, lambda g, out, x: g * np.sinh(x))
_ufunc(np.tanh, lambda g, out, x: g * (1 - out * out))
_ufunc(np.arcsinh, lambda g, out, x: g / np.hypot(x, 1))
_ufunc(np.arccosh, lambda g, out, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)))
_ufunc(np.arctanh, lambda g, out, x: g / ((1 - x) * (1 + x)))
implements(np.radians)(_ufunc(np.deg2rad, lambda g, out, x: g * (math.pi / 180)))
implements(np.degrees)(_ufunc(np.rad2deg, lambda g, out, x: g * (180 / math.pi)))

absolute = implements(np.fabs)(_ufunc(np.absolute, lambda g, out, x: g * np.sign(x)))
absolute.squared = lambda x: x**2
_ufunc(np.copysign, lambda g, out, x, y: g * np.sign(x) * np.sign(out), None)
_ufunc(
    np.maximum,
    lambda g, out, x, y: _share(g, x < y, x == y),
    lambda g, out, x, y: _share(g, y < x, x == y),
)
_ufunc(
    np.minimum,
    lambda g, out, x, y: _share(g, x > y, x == y),
    lambda g, out, x, y: _share(g, y > x, x == y),
)
for _ignores_nan in (np.fmax, np.fmin):
    _ufunc(
        _ignores_nan,
        lambda g, out, x, y: _share(g, x != out, x == y),
        lambda g, out, x, y: _share(g, y != out, x == y),
    )


@op(
    None,
    lambda g, out, condition, x, y: np.where(condition, g, 0),
    lambda g, out, condition, x, y: np.where(condition, 0, g),
    broadcasts=True,
)
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@op(lambda g, out, x, dtype: g)  # the engine casts each gradient to its input's dtype
def astype(x: Array, *, dtype: np.dtype[Any]) -> Array:
    return as_array(x.astype(dtype))


where.elementwise = astype.elementwise = where.masks = True
where.selects = lambda condition, position: np.logical_xor(condition, position == 2)
for _grows in (exp, exp2, expm1, sinh, cosh, power, float_power):
    _grows.masks, _grows.overflows = True, len(_grows.rules) - 1  # by its exponent


@implements(np.where)
def _where(condition: Array, *choices: Array) -> Array:
    return where(condition, *choices) if choices else np.nonzero(plain(condition))


@implements(np.clip)
def _clip(
    a: Array,
    a_min: Array = None,
    a_max: Array = None,
    out: None = None,
    *,
    min: Array = None,
    max: Array = None,
) -> Array:
    refuse("clip", out=out)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@implements(np.astype)
def _astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    return x.astype(dtype)


@implements(np.copy, np.real)
def _copy(a: Value, order: str = "K") -> Value:
    return a.copy()


@implements(np.polyval)
def _polyval(p: Array, x: Array) -> Array:
    total = np.zeros_like(x)
    for coefficient in p:
        total = total * x + coefficient
    return total
