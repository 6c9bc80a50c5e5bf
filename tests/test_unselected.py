"""Rows that `where` leaves out change no derivative, whatever they hold and whatever made them."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tinygrad_bp as tg
from tinygrad_bp import grad, hvp, jit, jvp, op


@op(
    lambda g, out, h, w: g * w[0] / (2 * np.sqrt(h)),
    lambda g, out, h, w: np.eye(3, 1) * (g * np.sqrt(h)).sum(0),
)
def scaled_root(h, w):
    return np.sqrt(h) * w[0]


# Each maps rows of three positive numbers to such rows, one by one, with shared weights.
STEPS = {
    "sqrt": lambda h, w: np.sqrt(h * w[0]),
    "log": lambda h, w: np.log(h) ** 2 + w[1],
    "divide": lambda h, w: w[2] / h,
    "power": lambda h, w: h ** (w[0] / 2),
    "exp": lambda h, w: np.exp(np.sin(h) * w[1]),
    "matmul": lambda h, w: h @ w,
    "einsum": lambda h, w: np.einsum("ni,ij,nj->nj", h, w, 1 / h),
    "row products": lambda h, w: np.einsum("ni,ni->n", h, 1 / (h + w[0]))[:, None] * w[1],
    "solve": lambda h, w: np.linalg.solve(w + 5 * np.eye(3), h.T).T ** 2 + 1,
    "softmax": lambda h, w: tg.softmax(np.log(h) * w[0]),
    "logsumexp": lambda h, w: tg.logsumexp(h, axis=1, keepdims=True) * w[0],
    "norm": lambda h, w: h / np.linalg.norm(h * w[0], axis=1, keepdims=True),
    "std": lambda h, w: np.std(h * w[0], axis=1, keepdims=True) + w[1],
    "max": lambda h, w: h / (h * w[0]).max(1, keepdims=True) + w[1],
    "prod": lambda h, w: np.prod(h, 1, keepdims=True) ** 0.25 * w[0],
    "scans": lambda h, w: np.cumsum(h, 1) + np.sqrt(np.cumprod(h * w[0], 1)),
    "sort": lambda h, w: np.sort(h * w[0], axis=1),
    "join": lambda h, w: np.concatenate([h[:, [2, 2]], h[:, :1] * w[0, 0]], axis=1),
    "where": lambda h, w: np.where(h > 1, np.sqrt(h - 1), w[0]),
    "own op": scaled_root,
}


def rows(names, h, w):
    for name in names:
        h = STEPS[name](h, w)
    return h


def guarded(names):
    return lambda args: np.where([[True], [False], [True]], rows(names, *args), 0).sum()


def without(names):
    return lambda args: rows(names, args[0][::2], args[1]).sum()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=100)
@example(["sqrt", "matmul"], 0, 1)  # a dead zero that is finite, with an infinite slope
@example(["sqrt", "solve"], 0, 1)  # the same, through a rule that reads its result
@example(["softmax", "join"], 0, 1)  # a dead result on which live gradients depend
@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4),
    st.sampled_from([0, -1, np.inf, -np.inf, np.nan]),
    st.sampled_from([slice(None), 1]),
)
def test_derivatives_equal_those_without_the_row(names, poison, columns):
    h, w, *direction = np.random.default_rng(0).uniform(0.5, 1.5, (4, 3, 3))
    h[1, columns] = poison
    for derivative in (
        lambda f: grad(f)([h, w]),
        lambda f: jvp(f, ([h, w],), (direction,))[1],
        lambda f: hvp(f)([h, w], direction),
    ):
        found, expected = derivative(guarded(names)), derivative(without(names))
        assert_allclose(found, expected, 1e-9, 1e-9, equal_nan=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", STEPS)
def test_so_too_in_a_program_that_was_traced_on_clean_rows(name):
    def derivatives(f):
        return lambda point, direction: [grad(f)(point), hvp(f)(point, direction)]

    names = ["sqrt", name]
    h, w, *direction = np.random.default_rng(0).uniform(0.5, 1.5, (4, 3, 3))
    compiled = jit(derivatives(guarded(names)), "numpy")
    for number in (1, 1, 0, -1, np.inf):
        h[1] = number
        expected = derivatives(without(names))([h, w], direction)
        assert_allclose(compiled([h, w], direction), expected, 1e-9, 1e-9, equal_nan=False)
