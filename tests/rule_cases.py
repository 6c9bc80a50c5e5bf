"""Functions with hand-derived rules, at the kinds of point that fool finite differences.

Each family draws a function, its right rule and a point. `cases` pairs each with wrong rules.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinygrad_bp import op


class Case(NamedTuple):
    name: str
    forward: Callable
    rule: Callable  # (g, out, x) -> the gradient at x
    x: np.ndarray
    right: bool

    @property
    def op(self):
        return op(self.rule, name=self.name)(self.forward)


FAMILIES = {}


def family(subtle=True):
    """Register a family. Where it is `subtle`, rounding leaves room to see 1 part in 100,000."""
    return lambda draw: FAMILIES.setdefault(draw.__name__, (draw, subtle))


def elementwise(forward, slope, x):
    return forward, lambda g, out, x: g * slope(x), x


def decades(rng, low, high, size=None):
    return 10.0 ** rng.uniform(low, high, size)


def signs(rng, size):
    return rng.choice([-1, 1], size)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


def smooth(rng):
    return [
        (np.sin, np.cos),
        (np.exp, np.exp),
        (np.arctan, lambda x: 1 / (1 + x * x)),
        (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
        (lambda x: x**3 - 2 * x, lambda x: 3 * x * x - 2),
    ][rng.integers(5)]


def nearly_tied(rng):
    x = rng.standard_normal(5) * decades(rng, -1, 1)
    x[:3] = x.max() + abs(x.max()) * decades(rng, -9, -3) * np.array([1, 2.1, 3.3])
    return rng.permutation(x)


@family()
def float32(rng):
    return elementwise(*smooth(rng), rng.standard_normal(5).astype(np.float32))


@family(subtle=False)
def float32_inside(rng):
    f, slope = smooth(rng)
    return elementwise(lambda x: f(x.astype(np.float32)).astype(x.dtype), slope, rng.normal(size=5))


@family(subtle=False)
def float32_result(rng):
    f, slope = smooth(rng)
    return elementwise(lambda x: f(x).astype(np.float32), slope, rng.standard_normal(5))


@family()
def near_kink(rng):
    at, leak = rng.choice([0, 1, -6]), rng.choice([0, 0.01, -1, 0.999])
    x = at + signs(rng, 6) * decades(rng, -9, -1, 6)
    x[0] = at + 1e-7
    return elementwise(
        lambda x: np.where(x > at, x - at, leak * (x - at)), lambda x: np.where(x > at, 1, leak), x
    )


@family()
def kink_under_a_sum(rng):
    x = signs(rng, 6) * decades(rng, -7, 0, 6)
    return elementwise(lambda x: np.sum(abs(x) + np.sin(x)), lambda x: np.sign(x) + np.cos(x), x)


@family()
def between_two_kinks(rng):
    width = decades(rng, -9, -1)
    x = width * np.array([-3, -0.9, 0.2, 0.99, 1.5])
    if rng.random() < 0.5:
        return elementwise(lambda x: np.clip(x, -width, width), lambda x: abs(x) < width, x)
    return elementwise(lambda x: x - np.clip(x, -width, width), lambda x: abs(x) > width, x)


@family()
def near_step(rng):
    x = rng.integers(-3, 4, 5) + signs(rng, 5) * decades(rng, -7, -1, 5)
    return elementwise(lambda x: x * np.floor(x) + x / 2, lambda x: np.floor(x) + 0.5, x)


@family()
def near_second_order_kink(rng):
    x = signs(rng, 6) * (1 + signs(rng, 6) * decades(rng, -12, -1, 6))
    return elementwise(
        lambda x: np.where(abs(x) < 1, x * x / 2, abs(x) - 0.5), lambda x: np.clip(x, -1, 1), x
    )


@family()
def max_near_tie(rng):
    return np.max, lambda g, out, x: g * (x == out), nearly_tied(rng)


@family()
def sort_near_tie(rng):
    return np.sort, lambda g, out, x: g[np.argsort(np.argsort(x))], nearly_tied(rng)


@family()
def curved_near_tie(rng):
    return elementwise(
        lambda x: np.arctan(x.max()) + x @ x,
        lambda x: (x == x.max()) / (1 + x * x) + 2 * x,
        nearly_tied(rng),
    )


@family()
def domain_edge_at_zero(rng):
    f, slope = [
        (np.log, lambda x: 1 / x),
        (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
        (lambda x: x * np.log(x), lambda x: np.log(x) + 1),
        (lambda x: x**1.5, lambda x: 1.5 * np.sqrt(x)),
    ][rng.integers(4)]
    return elementwise(f, slope, decades(rng, -40, 1, 4))


@family()
def domain_edge_at_one(rng):
    f, slope = [
        (np.arccos, lambda x: -1 / np.sqrt((1 - x) * (1 + x))),
        (np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
        (lambda x: np.log(1 - x), lambda x: 1 / (x - 1)),
    ][rng.integers(3)]
    return elementwise(f, slope, 1 - decades(rng, [-10, -8, -3], -1))


@family()
def near_pole(rng):
    x = np.pi / 2 + signs(rng, 4) * decades(rng, [-9, -9, -6, -3], -1)
    return elementwise(np.tan, lambda x: 1 / np.cos(x) ** 2, x)


@family()
def input_scale(rng):
    (f, slope), scale = smooth(rng), decades(rng, -15, 15)
    x = scale * rng.standard_normal(5)
    return elementwise(lambda x: f(x / scale), lambda x: slope(x / scale) / scale, x)


@family()
def output_scale(rng):
    (f, slope), scale = smooth(rng), decades(rng, -100, 100)
    return elementwise(lambda x: scale * f(x), lambda x: scale * slope(x), rng.standard_normal(5))


@family()
def mixed_scales(rng):
    power = rng.choice([-2, -1, 2, 3])
    x = signs(rng, 8) * decades(rng, -9, 9, 8)
    return elementwise(lambda x: x**power, lambda x: power * x ** (power - 1), x)


@family()
def large_argument(rng):
    return elementwise(np.sin, np.cos, decades(rng, [1, 2, 2], [3, 9, 9]))


@family()
def high_curvature(rng):
    k = decades(rng, 2, 6)
    return elementwise(lambda x: np.sin(k * x), lambda x: k * np.cos(k * x), rng.uniform(-1, 1, 5))


@family()
def narrow_bump(rng):
    k, at = decades(rng, 2, 6), rng.standard_normal()
    return elementwise(
        lambda x: np.exp(-((k * (x - at)) ** 2)),
        lambda x: -2 * k * k * (x - at) * np.exp(-((k * (x - at)) ** 2)),
        at + rng.standard_normal(4) / k,
    )


@family()
def ripple(rng):
    k = decades(rng, 2, 5)
    x = rng.standard_normal(4)
    return elementwise(lambda x: x + np.sin(k * x) / k, lambda x: 1 + np.cos(k * x), x)


@family(subtle=False)
def slight_feature(rng):
    k = decades(rng, 5, 9)
    f, slope = [
        (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
        (lambda x: np.clip(x, -1, 1), lambda x: abs(x) < 1),
    ][rng.integers(2)]
    x = rng.uniform(-0.9, 0.9, 3) / k
    return elementwise(lambda x: np.exp(x) + f(k * x) / k, lambda x: np.exp(x) + slope(k * x), x)


@family(subtle=False)
def float32_network(rng):
    w = rng.standard_normal((6, 5)).astype(np.float32)
    return (
        lambda x: np.tanh(x.astype(np.float32) @ w).sum() + x @ x,
        lambda g, out, x: g * (w @ (1 - np.tanh(x @ w) ** 2) + 2 * x),
        rng.standard_normal(6) * 0.3,
    )


@family()
def offset(rng):
    (f, slope), shift = smooth(rng), decades(rng, 2, 7)
    return elementwise(lambda x: f(x) + shift, slope, rng.standard_normal(5))


@family(subtle=False)
def huge_offset(rng):
    (f, slope), shift = smooth(rng), decades(rng, 7, 11)
    return elementwise(lambda x: f(x) + shift, slope, rng.standard_normal(5))


@family(subtle=False)
def cancelled_offset(rng):
    (f, slope), shift, rest = smooth(rng), decades(rng, 2, 10), rng.choice([0, 1])
    return elementwise(
        lambda x: (f(x) + shift) - shift + rest * x, lambda x: slope(x) + rest, rng.normal(size=5)
    )


@family(subtle=False)
def cancellation_near_zero(rng):
    f, slope = [
        (lambda x: 1 - np.cos(x), np.sin),
        (lambda x: np.log(1 + x), lambda x: 1 / (1 + x)),
        (lambda x: np.exp(x) - 1 - x, np.expm1),
        (lambda x: np.sqrt(1 + x * x) - 1, lambda x: x / np.sqrt(1 + x * x)),
    ][rng.integers(4)]
    return elementwise(f, slope, decades(rng, [-14, -12, -8, -6], -2))


@family(subtle=False)
def saturated(rng):
    f, slope = [
        (sigmoid, lambda x: sigmoid(x) * (1 - sigmoid(x))),
        (lambda x: np.tanh(x / 2), lambda x: (1 - np.tanh(x / 2) ** 2) / 2),
        (lambda x: np.log(1 + np.exp(-x)), lambda x: -sigmoid(-x)),
        (lambda x: np.log(sigmoid(x)), lambda x: 1 - sigmoid(x)),
    ][rng.integers(4)]
    return elementwise(f, slope, rng.uniform([12, 15, 25, 30], [22, 60, 40, 40]))


@family()
def far_tail(rng):
    return elementwise(sigmoid, lambda x: sigmoid(x) * sigmoid(-x), -rng.uniform(20, 600, 4))


@family()
def confident_softmax(rng):
    x = rng.standard_normal(4) * rng.uniform(5, 30)
    return softmax, lambda g, out, x: out * (g - g @ out), x


@family()
def confident_log_softmax(rng):
    x = rng.standard_normal(4) * rng.uniform(5, 30)
    return lambda x: np.log(softmax(x)), lambda g, out, x: g - softmax(x) * g.sum(), x


@family()
def ill_conditioned(rng):
    u, v = np.linalg.qr(rng.standard_normal((2, 3, 3)))[0]
    x = u * [1, 0.1, decades(rng, -5, -1)] @ v
    return np.linalg.inv, lambda g, out, x: -out.T @ g @ out.T, x


@family()
def tiny_beside_huge(rng):
    return (
        lambda x: np.array([1e9 + np.sin(x[0]), 1e-9 * np.sin(x).sum()]),
        lambda g, out, x: np.cos(x) * (g[0] * (np.arange(3) == 0) + 1e-9 * g[1]),
        rng.standard_normal(3),
    )


@family(subtle=None)
def zero_gradient(rng):
    """The rules give rounding noise, and no multiple of that is wrong."""
    scale, less = decades(rng, -6, 4), rng.choice([0, 1])

    def rule(g, out, x):
        return scale * g * softmax(x) * (1 - softmax(x).sum())

    return lambda x: scale * (softmax(x).sum() - less), rule, rng.normal(size=rng.integers(2, 9))


@family(subtle=None)
def stationary_point(rng):
    at, lift, power = rng.choice([0, 1, 100]), rng.choice([0, 1]), rng.choice([2, 2.5, 3, 4])
    return elementwise(
        lambda x: abs(x - at) ** power + lift,
        lambda x: power * np.sign(x - at) * abs(x - at) ** (power - 1),
        np.full(2, float(at)),
    )


def cases(seed):
    """One right case from each family, and the wrong ones that go with it."""
    for name, (draw, subtle) in FAMILIES.items():
        forward, rule, x = draw(np.random.default_rng([seed, *name.encode()]))
        yield Case(name, forward, rule, x, right=True)
        slips = {} if subtle is None else {"negated": -1, "doubled": 2, "zero": 0}
        for slip, factor in (slips | ({"1e-5 off": 1 + 1e-5} if subtle else {})).items():

            def wrong(g, out, x, rule=rule, factor=factor):
                return factor * rule(g, out, x)

            yield Case(f"{name}, {slip}", forward, wrong, x, right=False)
