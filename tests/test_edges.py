"""Kinks, zeros, unselected branches and overflows, by every route to a derivative."""

import numpy as np
import pytest
from edge_cases import CASES
from numpy.testing import assert_allclose

from tinygrad_bp import Value, grad, hessian, hvp, jacobian, jvp, no_grad
from tinygrad_bp.core.sweep import Sweep

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def by_backward(f, inputs):
    values = [Value(x) for x in inputs]
    f(*values).backward()
    return [value.grad for value in values]


def by_grad(f, inputs):
    return grad(f, tuple(range(len(inputs))))(*inputs)


def by_a_gradient_that_can_be_differentiated(f, inputs):
    return [gradient.data for gradient in by_grad(f, [Value(x) for x in inputs])]


@pytest.mark.parametrize("route", [by_backward, by_grad, by_a_gradient_that_can_be_differentiated])
@pytest.mark.parametrize("name", CASES)
def test_reverse_mode(name, route):
    f, inputs, expected = CASES[name]
    for found, wanted in zip(route(f, inputs), expected, strict=True):
        assert found.shape == wanted.shape
        assert_allclose(found, wanted, rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("name", CASES)
def test_forward_mode(name):
    f, inputs, expected = CASES[name]
    rng = np.random.default_rng(0)
    tangents = [rng.uniform(1, 2, np.shape(x)) for x in inputs]
    wanted = sum(np.sum(a * b) for a, b in zip(expected, tangents, strict=True))
    found = jvp(f, inputs, tangents)[1]
    if np.isnan(wanted):
        assert not np.isfinite(found)
    else:
        assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: np.where(x > 0, x**1.5, 0).sum(), [-1, 0, 4], np.diag([0, 0, 0.375])),
        (lambda x: np.where(x > 0, x * np.log(x), 0).sum(), [-1, 0, 4], np.diag([0, 0, 0.25])),
        (lambda x: np.where(x != 0, np.sin(x) / x, 1 - x * x / 6).sum(), [0], [[-1 / 3]]),
        (lambda x: np.sum(1 / (1 + np.exp(-x))), [-800, 800], np.zeros((2, 2))),
        (
            lambda w: np.where([True, False], (np.array([[1, 2], [np.nan, 1]]) @ w) ** 2, 0).sum(),
            [1, 1],
            [[2, 4], [4, 8]],
        ),
        # At each of these a gradient is zero by chance, and its own slope is not.
        (lambda x: np.sum((np.exp(x) - 1) ** 2), [0, 0], 2 * np.eye(2)),
        (lambda x: np.sum(np.where(x > -1, np.expm1(x), 0) ** 2), [0, -2], np.diag([2, 0])),
        (lambda x: x[0] * np.exp(x[1]), [0, 0], [[0, 1], [1, 0]]),
        (lambda x: np.linalg.norm(x) ** 2, [0, 0], 2 * np.eye(2)),
        (lambda x: np.sum(abs(x) ** 2) + np.std(x) ** 2, [0, 0], [[2.5, -0.5], [-0.5, 2.5]]),
        (np.prod, [0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        (lambda x: np.sum(x ** np.arange(4)), [0, 0, 0, 0], np.diag([0, 0, 2, 0])),
        (lambda x: x[0] ** x[1], [2, 0], [[0, 0.5], [0.5, np.log(2) ** 2]]),
        (
            lambda x: np.linalg.det(x.reshape(2, 2)),
            [0, 0, 0, 0],
            np.fliplr(np.diag([1, -1, -1, 1])),
        ),
    ],
)
def test_second_derivatives(f, x, expected):
    x = np.array(x, float)
    assert_allclose(hessian(f)(x), expected, atol=1e-14)
    v = np.arange(1.0, len(x) + 1)
    assert_allclose(hvp(f)(x, v), expected @ v, atol=1e-14)
    assert_allclose(jvp(grad(f), (x,), (v,))[1], expected @ v, atol=1e-14)


def test_a_tall_jacobian_of_a_guarded_model():
    t = np.array([-1.0, 0.0, 4.0])
    found = jacobian(lambda p: np.where(t > 0, p[0] * np.sqrt(p[1] * t), 0))([3.0, 1.0])
    assert found.tolist() == [[0, 0], [0, 0], [2, 3]]


def test_intermediates_beneath_an_unselected_branch_hold_zero():
    x = Value([-1.0, 4.0])
    doubled = 2 * x
    np.where(x > 0, np.log(doubled), 0).sum().backward()
    assert doubled.grad.tolist() == [0, 0.125]


@pytest.mark.parametrize("exponent", [np.float32(0.1), np.full(1, 0.1, np.float32)])
def test_a_float32_exponent_does_not_coarsen_a_float64_gradient(exponent):
    y = exponent.item()
    assert_allclose(grad(lambda x: np.sum(x**exponent))(50.0), y * 50 ** (y - 1), rtol=1e-14)


def test_sigmoid_written_out_in_float32():
    x = np.array([-100, 0], np.float32)
    assert grad(lambda x: np.sum(1 / (1 + np.exp(-x))))(x).tolist() == [0, 0.25]


def test_an_exp_that_did_not_overflow_asks_for_no_masks():
    assert not Sweep([np.exp(Value([1.0, 700.0]))]).masks
    assert Sweep([np.exp(Value([1.0, 800.0]))]).masks


def test_guards_hold_when_no_graph_is_recorded_outside():
    with no_grad():
        assert grad(lambda x: np.where(x > 0, np.sqrt(x), 0))(-1.0) == 0
