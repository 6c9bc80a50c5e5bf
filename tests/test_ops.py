"""Every op against NumPy's result, and against derivatives of that result taken numerically."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import CASES

import tinygrad_bp as tg
from tinygrad_bp import Value, grad, hessian, jvp
from tinygrad_bp.core.modes import Observer, using
from tinygrad_bp.core.registry import BUILTIN, NO_GRADIENT, NUMPY

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def parts(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def numbers(x):
    return x.data if isinstance(x, Value) else x


def slope(f, step=1e-3):
    """f'(0), by the central difference of fourth order."""
    return (8 * (f(step) - f(-step)) - (f(2 * step) - f(-2 * step))) / (12 * step)


def moved(inputs, directions, distance):
    return [np.asarray(x + distance * d) for x, d in zip(inputs, directions, strict=True)]


def dot(left, right):
    return sum(np.sum(a * b) for a, b in zip(left, right, strict=True))


@each_case
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_value_shape_and_dtype_are_numpys(case, dtype):
    inputs = [x.astype(dtype) for x in case.draw(np.random.default_rng(0))]
    values = [Value(x) for x in inputs]
    tolerance = 200 * np.finfo(dtype).eps
    results = parts(case.f(*values))
    for found, expected in zip(results, parts(case.reference(*inputs)), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(numbers(found), expected, rtol=tolerance, atol=tolerance)
        if isinstance(found, Value) and found.requires_grad:
            found.backward(np.ones(found.shape))
    for x, value in zip(inputs, values, strict=True):
        assert (value.grad.shape, value.grad.dtype) == (x.shape, dtype)
        np.testing.assert_array_equal(value.data, x)


@each_case
def test_first_and_second_derivatives(case):
    @settings(max_examples=2)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = np.random.default_rng(seed)
        inputs = case.draw(rng)
        weights = [rng.uniform(0.5, 1, x.shape) for x in parts(case.reference(*inputs))]
        u, v = ([rng.uniform(-1, 1, x.shape) for x in inputs] for _ in range(2))

        def cost(f, arrays):  # curved, so that a linear op's rule is differentiated too
            results = parts(f(*arrays))
            return dot(weights, [x + 0.1 * x * x for x in results])

        def numerical(at):
            return slope(lambda t: cost(case.reference, moved(at, u, t)))

        def along_u(at):
            return dot(grad(lambda arrays: cost(case.f, arrays))(at), u)

        expected = pytest.approx(numerical(inputs), rel=1e-7, abs=1e-7)
        assert along_u(inputs) == expected
        assert jvp(lambda *arrays: cost(case.f, arrays), inputs, u)[1] == expected
        if case.order == 2:
            size = 1 + abs(cost(case.reference, inputs))  # rounding error grows with it
            second = slope(lambda t: numerical(moved(inputs, v, t)))
            assert dot(grad(along_u)(inputs), v) == pytest.approx(second, rel=1e-6, abs=1e-8 * size)

    check()


def test_every_op_and_numpy_function_has_a_case(monkeypatch):
    ops, functions = set(), set()

    class Watch(Observer):
        def pulled(self, node, position, g, gradient):
            ops.add((node._op.name, 0 if node._op.variadic else position))

    def spy(function, target):
        return lambda *args, **kwargs: functions.add(function) or target(*args, **kwargs)

    ours = {f: target for f, target in NUMPY.items() if is_ours(target)}
    for function, target in ours.items():
        monkeypatch.setitem(NUMPY, function, spy(function, target))
    for case in CASES:

        def total(arrays, case=case):
            return sum(np.sum(x * x) for x in parts(case.f(*arrays)))

        inputs = case.draw(np.random.default_rng(0))
        with using(observer=Watch()):
            grad(total)(inputs)
    rules = {(op.name, at) for op in BUILTIN.values() for at, rule in enumerate(op.rules) if rule}
    assert rules - ops == set()
    assert set(ours) - functions == set()


def is_ours(target):
    target = getattr(target, "__wrapped__", target)
    return target.builtin if isinstance(target, tg.Op) else True


@pytest.mark.parametrize("order", [2, -2, "nuc"])
def test_singular_values_refuse_a_second_derivative_by_name(order):
    with pytest.raises(ValueError, match="singular_values"):
        hessian(lambda a: np.linalg.norm(a, order))(np.array([[1.0, 2.0], [3.0, 5.0]]))


TAKE_TWO = {np.isclose, np.allclose, np.array_equal, np.array_equiv, np.searchsorted, np.digitize}


@pytest.mark.parametrize("function", sorted(NO_GRADIENT, key=lambda f: f.__name__))
def test_functions_without_a_gradient_give_plain_results(function):
    x = np.array([-1.5, 0.0, 2.25])
    others = [x + 1] if function in TAKE_TWO or getattr(function, "nin", 1) == 2 else []
    others = [1] if function is np.argpartition else others
    found, expected = function(Value(x), *others), function(x, *others)
    assert type(found) is type(expected)
    if function is not np.empty_like:
        np.testing.assert_equal(found, expected)


def write_item(target, item):
    target[0] = item


def add_in_place(array, v):
    array += v


@pytest.mark.parametrize(
    ("spelling", "way_out"),
    [
        (lambda a, v: a.dot(v), "@"),
        (lambda a, v: np.array([v, v]), "np.stack"),
        (lambda a, v: np.array([v[0], v[1]]), "np.stack"),
        (lambda a, v: np.sum([v[0], v[1]]), "np.stack"),
        (lambda a, v: np.asarray(v), "v.data"),
        (lambda a, v: a[v], "np.take"),
        (lambda a, v: a[v[0]], "np.take"),
        (lambda a, v: v[v], "np.take"),
        (add_in_place, r"a = a \+ v"),
        (lambda a, v: np.exp(v, out=a), "np.exp.*out="),
        (lambda a, v: np.exp(v, a), "np.exp.*out="),
        (lambda a, v: np.cumsum(v, out=a), "np.cumsum.*out="),
        (lambda a, v: v.cumsum(out=a), "np.cumsum.*out="),
        (lambda a, v: np.add.at(a, [0, 1], v), "np.add"),
        (lambda a, v: np.exp(v, where=a > 0), "np.exp.*where="),
        (lambda a, v: np.add.reduce(v), "np.add.reduce"),
        (lambda a, v: write_item(v, 1.0), "np.where"),
        (lambda a, v: np.fft.fft(v), r"np.fft.fft.*@op\(rule, numpy=np.fft.fft\)"),
        (lambda a, v: np.linalg.eigh(np.diag(v)), "np.linalg.eigh.*@op"),
        (lambda a, v: np.pad(v, 1, "median"), "np.pad"),
        (lambda a, v: float(v[0]), r"v.item\(\)"),
        (lambda a, v: math.exp(v[0]), "np.exp"),
        (lambda a, v: tg.softmax(v, axis=v), "softmax.*by position"),
        (lambda a, v: v * 1j, "complex"),
    ],
)
def test_spellings_that_would_drop_the_gradient_raise(spelling, way_out):
    array = np.array([3.0, 4.0])
    with pytest.raises(TypeError, match=way_out):
        spelling(array, Value([0.0, 1.0]))
    assert array.tolist() == [3.0, 4.0]


def test_a_value_cannot_be_stored_in_a_plain_array():
    with pytest.raises((TypeError, ValueError)):
        write_item(np.zeros(2), Value(1.0))
    with pytest.raises(TypeError, match="drop the gradient"):
        write_item(np.zeros((2, 2)), Value([1.0, 2.0]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("op", "values", "slopes"),
    [
        (tg.sigmoid, [0, 1], [0, 0]),
        (tg.softplus, [0, 1000], [0, 1]),
        (tg.log_sigmoid, [-1000, 0], [1, 0]),
        (tg.softmax, [0, 1], [0, 0]),
        (tg.log_softmax, [-2000, 0], [1, -1]),
        (tg.logsumexp, 1000, [0, 1]),
    ],
)
def test_activations_are_exact_and_quiet_at_extremes(op, values, slopes, dtype):
    x = Value([-1000, 1000], dtype=dtype)
    y = op(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == (values, slopes)
    assert np.isfinite(hessian(lambda x: op(x).sum())(x.data)).all()


@pytest.mark.parametrize(
    "read", [lambda x, i: x[i], lambda x, i: x[i : i + 1], lambda x, i: x[[i]]]
)
def test_reading_elements_one_at_a_time_makes_one_gradient_array(read, monkeypatch):
    x = Value(np.arange(500.0))
    total = sum(read(x, i) ** 2 for i in range(500))
    large = []
    for maker in [np.zeros, np.array]:

        def counted(*args, make=maker, **kwargs):
            made = make(*args, **kwargs)
            large.extend([made] if made.size >= 500 else [])
            return made

        monkeypatch.setattr(np, maker.__name__, counted)
    total.backward()
    assert len(large) == 1
    np.testing.assert_array_equal(x.grad, 2 * x.data)
