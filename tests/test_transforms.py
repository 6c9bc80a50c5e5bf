"""grad, vjp, jvp, jacobian, hessian and hvp: alone, nested, and in scipy's hands."""

import itertools
import math
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_bp import Value, grad, hessian, hvp, jacobian, jvp, no_grad, op, value_and_grad, vjp

DERIVATIVES = {
    "grad": grad,
    "jacobian": jacobian,
    "jvp": lambda f: lambda x: jvp(f, (x,), (1.0,))[1],
    "vjp": lambda f: lambda x: vjp(f, x)[1](1.0)[0],
    "tall": lambda f: lambda x: jacobian(lambda y: f(y) * np.ones(2))(x)[1],
}


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize("names", list(itertools.product(DERIVATIVES, repeat=3)), ids="-".join)
def test_any_mix_gives_the_third_derivative(names):
    def f(x):
        return x * np.exp(2 * x)

    for name in names:
        f = DERIVATIVES[name](f)
    found = f(0.5)
    assert type(found) is np.float64
    assert found == pytest.approx((8 * 0.5 + 12) * math.e)


def test_the_sixth_derivative():
    f = np.tanh
    for _ in range(5):
        f = grad(f)
    assert (f(0.0), grad(f)(0.0)) == (16, 0)


@pytest.mark.parametrize("inner", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("outer", DERIVATIVES.values(), ids=DERIVATIVES)
def test_perturbations_are_not_confused(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(1.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y)(x))(3.0) == 6
    assert outer(lambda x: inner(lambda y: x * y * y)(x * x))(3.0) == 54
    assert outer(lambda x: x * inner(lambda y: x)(x))(3.0) == 0
    assert outer(lambda x: x * inner(lambda y: y)(x))(3.0) == 1


def test_tangents_and_cotangents_can_be_differentiated():
    assert grad(lambda v: jvp(lambda x: x**3, (2.0,), (v * v,))[1])(5.0) == 120
    assert grad(lambda v: vjp(lambda x: x**3, 2.0)[1](v * v)[0])(5.0) == 120
    assert grad(lambda x: jvp(lambda y: y**3, (x,), (x,))[1])(2.0) == 36
    assert grad(lambda x: value_and_grad(lambda y: y**3)(x)[0])(2.0) == 12


def test_one_value_given_twice_is_two_arguments():
    x = Value(3.0)
    assert [g.item() for g in grad(lambda a, b: a * b * b, (0, 1))(x, x)] == [9, 18]


def test_nests_keep_their_form_and_unused_inputs_get_zeros():
    Pair = namedtuple("Pair", "left right")
    params = {"w": [np.ones(2), (3, None)], "pair": Pair(2.0, [[1, 2]])}
    found = grad(lambda p: p["w"][0].sum() * p["w"][1][0] + p["pair"].left ** 2)(params)
    np.testing.assert_equal(found, {"w": [[3, 3], (2, None)], "pair": (4, [[0, 0]])})
    assert type(found["pair"]) is Pair and type(found["pair"].right) is np.ndarray


def test_argnums_and_other_arguments():
    def f(a, text, b, *, scale):
        return scale * a * b ** len(text)

    assert grad(f, 2)(2.0, "xyz", 1.0, scale=5) == grad(f, -1)(2.0, "xyz", 1.0, scale=5) == 30
    assert value_and_grad(f, (2, 0))(2.0, "xyz", 1.0, scale=5) == (10, (30, 5))
    assert hvp(lambda x, k: k * x**3)(2.0, 10.0, 5) == 600


def test_jacobians_are_shaped_result_first():
    a, x = np.arange(24.0).reshape(2, 3, 4), np.ones(4)
    assert_allclose(jacobian(lambda x: a @ x)(x), a)
    assert_allclose(jacobian(lambda y: np.tensordot(a, y))(np.ones((3, 4))), a)
    found = jacobian(lambda x, k: {"all": k * x, "sum": x.sum()}, (0, 1))(x, 3.0)
    np.testing.assert_equal(found, {"all": (3 * np.eye(4), x), "sum": (x, 0)})
    found = hessian(lambda p: p["a"] ** 2 * p["b"].sum())({"a": 3.0, "b": x})
    np.testing.assert_equal(found["a"], {"a": 8, "b": 6 * x})
    assert found["b"]["b"].shape == (4, 4)
    assert jacobian(lambda x: x.sum() * np.ones(2))(np.zeros(0)).shape == (2, 0)


@pytest.mark.parametrize("shape", [(10_000, 5), (5, 10_000)])
def test_jacobian_takes_the_cheaper_direction(shape):
    calls = []
    watched = op(lambda g, out, x: calls.append(1) or g * 2)(lambda x: x * 2)
    twice = op(lambda g, out, x: watched(g))(lambda x: x * 2)  # its rule is seen in either mode
    a = np.random.default_rng(0).random(shape)
    assert_allclose(jacobian(lambda x: watched(twice(a @ x)))(np.ones(shape[1])), 4 * a)
    assert 5 <= len(calls) <= 6


def test_forward_and_reverse_are_transposes():
    rng = np.random.default_rng(0)
    x, w, dx, dw, u = rng.random((5, 3, 3))

    def f(x, w):
        return {"y": np.tanh(x @ w)}

    value, pushed = jvp(f, (x, w), (dx, dw))
    same, pullback = vjp(f, x, w)
    gx, gw = pullback({"y": u})
    assert_allclose(np.sum(pushed["y"] * u), np.sum(gx * dx + gw * dw))
    assert_allclose([value["y"], same["y"]], [f(x, w)["y"]] * 2)


@pytest.mark.parametrize("size", [3, 10_000])
def test_arrays_in_give_arrays_of_their_own_out(size):
    x = np.ones(size, np.float32)
    first, second = grad(lambda a, b: np.sum((a + b) ** 2), (0, 1))(x, x)
    value, pullback = vjp(lambda a: a, x)
    results = [
        x,
        first,
        second,
        grad(np.sum)(x),
        value,
        pullback(x)[0],
        *jvp(lambda a: a, (x,), (x,)),
    ]
    assert all(
        type(a) is np.ndarray and a.dtype == np.float32 and a.flags.writeable for a in results
    )
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(results, 2))


def test_a_lookup_in_a_table_allocates_its_gradient_and_no_copy():
    table = np.ones((20_000, 16))
    tracemalloc.start()
    found = grad(lambda table: np.sum(table[[3, 3, -1]] ** 2))(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * table.nbytes
    assert (found[3, 0], found[-1, 0], found.sum()) == (4, 2, 96)


def test_single_reads_stay_linear_at_second_order():
    size = 2000
    x = np.linspace(0, 1, size)
    tracemalloc.start()
    found = hvp(lambda x: sum(x[i] ** 3 for i in range(size)))(x, np.ones(size))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size * x.nbytes / 2  # an array for each read would be twice this
    assert_allclose(found, 6 * x)


def test_a_gradient_penalty_reaches_the_weights_and_transforms_touch_no_grad():
    w = Value([1.0, 2.0])
    slope = grad(lambda x: np.sum(w * x) ** 2)(np.array([1.0, 0.0]))  # 2 w0 w
    hessian(lambda v: np.sum(v * w * v))(w)
    assert w.grad.tolist() == [0, 0]
    np.sum(slope**2).backward()  # 4 w0² (w0² + w1²)
    assert w.grad.tolist() == [48, 16]


def test_transforms_work_under_no_grad_and_then_give_constants():
    w = Value(2.0)
    with no_grad():
        assert type(grad(lambda x: w * x * x)(3.0)) is np.float64
        assert grad(grad(lambda x: w * x**3))(1.0) == 12
        assert not grad(np.sin)(w).requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(np.sin)(np.ones(2)), "scalar.*jacobian"),
        (lambda: grad(lambda x: (x, x))(1.0), "tuple"),
        (lambda: grad(lambda x: None)(1.0), "None"),
        (lambda: grad(np.sin)("1"), "text"),
        (lambda: grad(np.sin, 1)(1.0), "argnums"),
        (lambda: grad(np.sin)(), "argnums"),
        (lambda: grad(np.add, (0, -2))(1.0, 1.0), "twice"),
        (lambda: jvp(np.sin, np.ones(1), np.ones(1)), "tuples"),
        (lambda: jvp(np.sin, (np.ones(2),), (np.ones(3),)), r"\(3,\)"),
        (lambda: vjp(lambda x: {"a": x}, 1.0)[1](1.0), "nested"),
    ],
)
def test_bad_calls_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_rosenbrock_against_scipys_formulas():
    optimize = pytest.importorskip("scipy.optimize")
    x, v = np.random.default_rng(0).normal(size=(2, 7))
    assert_allclose(grad(rosenbrock)(x), optimize.rosen_der(x))
    assert_allclose(hessian(rosenbrock)(x), optimize.rosen_hess(x))
    assert_allclose(hvp(rosenbrock)(x, v), optimize.rosen_hess_prod(x, v))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("BFGS", {}),
        ("L-BFGS-B", {}),
        ("Newton-CG", {"hessp": hvp(rosenbrock)}),
        ("trust-krylov", {"hessp": hvp(rosenbrock)}),
        ("trust-constr", {"hessp": hvp(rosenbrock)}),
        ("trust-exact", {"hess": hessian(rosenbrock)}),
    ],
)
def test_scipy_minimizes(method, options):
    minimize = pytest.importorskip("scipy.optimize").minimize
    found = minimize(value_and_grad(rosenbrock), [0, 0, 0], jac=True, method=method, **options)
    assert_allclose(found.x, 1, atol=1e-3)
