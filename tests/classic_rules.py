"""Cases for a gradient checker: 20 correct and 20 wrong rules.

Each case pairs a function with a hand-written vector-Jacobian product:

    forward(*inputs)     -> array
    vjp(g, out, *inputs) -> one array per input

``correct`` says whether the rule is right at ``inputs``. Correct cases sit where
finite differences tend to raise false alarms; wrong cases are common slips.
Every function is differentiable at its inputs and keeps their dtype, so a
checker may promote float32 inputs to float64.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tinygrad_bp import op


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    forward: Callable[..., np.ndarray]
    vjp: Callable[..., tuple[np.ndarray, ...]]
    inputs: tuple[np.ndarray, ...]
    correct: bool

    @property
    def op(self):
        rules = [lambda *args, at=at: self.vjp(*args)[at] for at in range(len(self.inputs))]
        return op(*rules, name=self.name)(self.forward)


CASES: list[Case] = []


def right(name, kind, forward, vjp, *inputs):
    CASES.append(Case(name, kind, forward, vjp, inputs, True))


def wrong(name, kind, forward, vjp, *inputs):
    CASES.append(Case(name, kind, forward, vjp, inputs, False))


def normal(*shape):
    return rng.standard_normal(shape)


def uniform(low, high, *shape):
    return rng.uniform(low, high, shape)


def total(x):
    """Sum of all elements, as a 0-d array."""
    return np.asarray(np.sum(x))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    e = np.exp(x - np.max(x, axis=axis, keepdims=True))
    return e / np.sum(e, axis=axis, keepdims=True)


def layernorm(x):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5)


def layernorm_vjp_without_variance_term(g, out, x):
    std = np.sqrt(np.var(x, axis=-1, keepdims=True) + 1e-5)
    return ((g - np.mean(g, axis=-1, keepdims=True)) / std,)


REPEATED = np.array([0, 2, 2, 4, 0, 2])


def gather_vjp_by_assignment(g, out, x):
    grad = np.zeros_like(x)
    grad[REPEATED] = g
    return (grad,)


def sin_vjp_with_one_bad_element(g, out, x):
    grad = g * np.cos(x)
    grad[617] *= 1.05
    return (grad,)


rng = np.random.default_rng(101)

# Correct rules

right("tanh", "easy", lambda x: np.tanh(x), lambda g, out, x: (g * (1 - out**2),), normal(3, 4))
right(
    "matmul",
    "easy",
    lambda a, b: a @ b,
    lambda g, out, a, b: (g @ b.T, a.T @ g),
    normal(3, 4),
    normal(4, 2),
)
right(
    "softmax",
    "easy",
    softmax,
    lambda g, out, x: (out * (g - np.sum(g * out, axis=-1, keepdims=True)),),
    normal(2, 5),
)

right(
    "sigmoid_float32",
    "float32",
    sigmoid,
    lambda g, out, x: (g * out * (1 - out),),
    normal(8).astype(np.float32),
)
right(
    "matmul_float32",
    "float32",
    lambda a, b: a @ b,
    lambda g, out, a, b: (g @ b.T, a.T @ g),
    normal(4, 6).astype(np.float32),
    normal(6, 3).astype(np.float32),
)

right(
    "relu_near_zero",
    "near_kink",
    lambda x: np.maximum(x, 0),
    lambda g, out, x: (g * (x > 0),),
    np.array([1e-7, -1e-7, 0.8, -1.3]),
)
right(
    "abs_near_zero",
    "near_kink",
    lambda x: np.abs(x),
    lambda g, out, x: (g * np.sign(x),),
    np.array([-1e-7, 2.0, 1e-7]),
)
right(
    "max_near_tie",
    "near_kink",
    lambda x: np.max(x, keepdims=True),
    lambda g, out, x: (g * (x == out),),
    np.array([0.3, 1.0, 1.0 + 1e-7, -0.5]),
)

right(
    "log_near_zero",
    "domain_edge",
    lambda x: np.log(x),
    lambda g, out, x: (g / x,),
    np.array([1e-8, 0.5, 3.0]),
)
right(
    "sqrt_near_zero",
    "domain_edge",
    lambda x: np.sqrt(x),
    lambda g, out, x: (g / (2 * out),),
    np.array([2.0, 1e-8, 4e-8]),
)

right(
    "square_of_large",
    "input_scale",
    lambda x: x**2,
    lambda g, out, x: (2 * g * x,),
    1e8 * uniform(1, 2, 5),
)
right(
    "reciprocal_of_small",
    "input_scale",
    lambda x: 1 / x,
    lambda g, out, x: (-g * out**2,),
    1e-8 * uniform(1, 2, 5),
)
right(
    "large_sine",
    "output_scale",
    lambda x: 1e8 * np.sin(x),
    lambda g, out, x: (1e8 * g * np.cos(x),),
    normal(6),
)
right(
    "small_exp", "output_scale", lambda x: 1e-8 * np.exp(x), lambda g, out, x: (g * out,), normal(6)
)

right(
    "fast_sine",
    "high_curvature",
    lambda x: np.sin(1e4 * x),
    lambda g, out, x: (1e4 * g * np.cos(1e4 * x),),
    uniform(-1, 1, 6),
)
right(
    "sine_plus_1e8",
    "output_offset",
    lambda x: np.sin(x) + 1e8,
    lambda g, out, x: (g * np.cos(x),),
    uniform(-1, 1, 5),
)
right(
    "sum_of_squares_plus_1e6",
    "output_offset",
    lambda x: np.asarray(np.sum(x**2) + 1e6),
    lambda g, out, x: (2 * g * x,),
    normal(7),
)
right(
    "saturated_sigmoid",
    "saturated",
    sigmoid,
    lambda g, out, x: (g * sigmoid(x) * sigmoid(-x),),
    np.array([-30.0, -18.0, 15.0, 20.0]),
)

right(
    "cube_at_zero", "zero_gradient", lambda x: x**3, lambda g, out, x: (3 * g * x**2,), np.zeros(4)
)
right(
    "softmax_sums_to_one",
    "zero_gradient",
    lambda x: total(softmax(x)),
    lambda g, out, x: (np.zeros_like(x),),
    normal(6),
)

# Wrong rules

wrong(
    "cos_without_minus",
    "sign_flip",
    lambda x: np.cos(x),
    lambda g, out, x: (g * np.sin(x),),
    normal(5),
)
wrong(
    "mean_without_1_over_n",
    "missing_factor",
    lambda x: total(x / x.size),
    lambda g, out, x: (g * np.ones_like(x),),
    normal(3, 4),
)
wrong(
    "squared_error_without_2",
    "missing_factor",
    lambda p, t: total((p - t) ** 2),
    lambda g, out, p, t: (g * (p - t), g * (t - p)),
    normal(6),
    normal(6),
)
wrong(
    "matvec_without_transpose",
    "transposed",
    lambda w, x: w @ x,
    lambda g, out, w, x: (np.outer(g, x), w @ g),
    normal(4, 4),
    normal(4),
)
wrong("sigmoid_prime_of_z", "z_for_a", sigmoid, lambda g, out, z: (g * z * (1 - z),), normal(6))
wrong(
    "gather_overwrites",
    "no_accumulation",
    lambda x: x[REPEATED],
    gather_vjp_by_assignment,
    normal(5),
)
wrong(
    "softmax_diagonal",
    "diagonal_jacobian",
    softmax,
    lambda g, out, x: (g * out * (1 - out),),
    normal(2, 5),
)
wrong(
    "layernorm_without_variance_term",
    "missing_term",
    layernorm,
    layernorm_vjp_without_variance_term,
    normal(3, 8),
)
wrong("exp_ignores_g", "upstream_ignored", lambda x: np.exp(x), lambda g, out, x: (out,), normal(5))
wrong(
    "sine_one_element_5_percent_off",
    "one_element",
    lambda x: np.sin(x),
    sin_vjp_with_one_bad_element,
    uniform(-1, 1, 1000),
)

wrong(
    "log10_with_2.3",
    "constant_1e-3",
    lambda x: np.log10(x),
    lambda g, out, x: (g / (2.3 * x),),
    uniform(0.5, 3, 6),
)
wrong(
    "exp2_with_0.69314",
    "constant_1e-5",
    lambda x: 2**x,
    lambda g, out, x: (0.69314 * g * out,),
    normal(6),
)

wrong(
    "tiny_sine_sign_flip",
    "tiny_gradient",
    lambda x: 1e-9 * np.sin(x),
    lambda g, out, x: (-1e-9 * g * np.cos(x),),
    normal(5),
)
wrong(
    "saturated_sigmoid_doubled",
    "tiny_gradient",
    sigmoid,
    lambda g, out, x: (2 * g * out * (1 - out),),
    uniform(-22, -20, 5),
)

wrong(
    "leaky_relu_without_leak",
    "negative_only",
    lambda x: np.where(x > 0, x, 0.01 * x),
    lambda g, out, x: (g * (x > 0),),
    np.array([0.7, -1.2, 2.1, 0.4, -0.3]),
)
wrong(
    "divide_denominator_not_squared",
    "second_input_only",
    lambda a, b: a / b,
    lambda g, out, a, b: (g / b, -g * a / b),
    normal(5),
    uniform(1.5, 3, 5),
)
wrong(
    "multiply_swapped",
    "swapped_inputs",
    lambda a, b: a * b,
    lambda g, out, a, b: (g * a, g * b),
    normal(2, 3),
    normal(2, 3),
)
wrong(
    "masked_sqrt_leaks_nan",
    "nan_gradient",
    lambda x: np.sqrt(np.where(x > 0, x, 1)),
    lambda g, out, x: (g * (x > 0) / (2 * np.sqrt(x)),),
    np.array([1.5, -0.7, 0.4]),
)

# Wrong rules at awkward points: a checker may not simply excuse these.

wrong(
    "tanh_not_squared_float32",
    "wrong_at_hard_point",
    lambda x: np.tanh(x),
    lambda g, out, x: (g * (1 - out),),
    normal(6).astype(np.float32),
)
wrong(
    "relu_threshold_too_high",
    "wrong_at_hard_point",
    lambda x: np.maximum(x, 0),
    lambda g, out, x: (g * (x > 1e-6),),
    np.array([0.9, 1e-7, -0.6]),
)
