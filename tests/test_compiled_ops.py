"""Compiled equals eager: for every op, for random compositions, and for every transform.

The first two calls of a compiled function trace it, so each test checks a third, on new numbers.
"""

import numpy as np
import pytest
from backends import compiled_backends
from edge_cases import CASES as EDGES
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from op_cases import CASES

import tinygrad_bp as tg
from tinygrad_bp import TraceError, Value, grad, hessian, hvp, jacobian, jit, jvp, op, vjp
from tinygrad_bp.core.tree import leaves


def assert_compiles(f, draw, backend, tolerance=1e-11):
    compiled = jit(f, backend)
    for _ in range(2):
        compiled(*draw())
    inputs = draw()
    for found, expected in zip(leaves(compiled(*inputs)), leaves(f(*inputs)), strict=True):
        assert (type(found), found.shape) == (type(expected), expected.shape)
        assert found.dtype == expected.dtype
        assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def with_gradients(f):
    def both(*inputs):
        results, pullback = vjp(lambda *xs: tuple(leaves(f(*xs))), *inputs)
        return results, pullback(tuple(np.cos(x) for x in results))

    return both


@compiled_backends
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_op_and_its_gradient(case, backend):
    rng = np.random.default_rng(0)
    if case.name.startswith("mask"):
        with pytest.raises(TraceError, match="np.where"):
            jit(with_gradients(case.f), backend)(*case.draw(rng))
    else:
        assert_compiles(with_gradients(case.f), lambda: case.draw(rng), backend)


@compiled_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in EDGES if name != "mask_from_comparison"])
def test_edges_that_the_trace_never_saw(name, backend):
    f, inputs, expected = EDGES[name]
    inputs = [np.array(x, float) for x in inputs]
    compiled = jit(grad(f, tuple(range(len(inputs)))), backend)
    rng = np.random.default_rng(0)
    for _ in range(2):
        compiled(*(np.array(rng.uniform(1.5, 2.5, x.shape)) for x in inputs))
    for found, wanted in zip(compiled(*inputs), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-13, atol=1e-13)


@op(lambda g, out, x, y: g * np.cos(x) * y, lambda g, out, x, y: g * np.sin(x), broadcasts=True)
def wave(x, y):
    return np.sin(x) * y


# Each makes a 3 x 3 matrix of moderate numbers from two others.
STEPS = {
    "arithmetic": lambda a, b: (a - b[0]) * b[:, :1] / (2 + a * a),
    "matmul": lambda a, b: np.tanh(a @ b.T),
    "einsum": lambda a, b: np.sin(np.einsum("ij,kj,k->ki", a, b, a[1])),
    "sigmoid": lambda a, b: tg.sigmoid(a + b),
    "relu": lambda a, b: tg.relu(a - 0.1) - tg.softplus(b),
    "softmax": lambda a, b: tg.softmax(a, axis=0) + tg.log_softmax(b) / 4,
    "logsumexp": lambda a, b: a - tg.logsumexp(b, axis=1, keepdims=True),
    "exp": lambda a, b: 1 / (1 + np.exp(a)) + np.log1p(b**2),
    "where": lambda a, b: np.where(a > 0.2, np.sqrt(a), b),
    "extremes": lambda a, b: np.clip(a, -0.3, 0.7) + b.max(0) - np.minimum(b, 0.4),
    "statistics": lambda a, b: (a - a.mean(0)) / (1 + b.var()),
    "scans": lambda a, b: np.cumsum(a, 1) / 3 + np.cumprod(np.cos(b), 0),
    "gather": lambda a, b: a[[2, 0, 2]] + b[::-1, [1]],
    "join": lambda a, b: np.concatenate([a[1:], np.roll(b, 1)[:1]]).T,
    "stack": lambda a, b: np.stack([a, b], 1).reshape(3, 3, 2).sum(-1) / 2,
    "pad": lambda a, b: np.pad(a[1:, :2], (1, 0)) + np.tril(b),
    "solve": lambda a, b: np.linalg.solve(np.tanh(a) + np.diag([4, 4, 4]).astype(a.dtype), b),
    "own op": lambda a, b: wave(a, b[1]),
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)),
    min_size=2,
    max_size=6,
)


@compiled_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(PROGRAMS, st.sampled_from([np.float64, np.float32]))
def test_random_compositions(backend, program, dtype):
    def f(*made):
        for name, left, right in program:
            made = (
                STEPS[name](made[0 if left > 5 else left % len(made)], made[right % len(made)]),
                *made,
            )
        return made[:2]

    rng = np.random.default_rng(0)
    tolerance = 500 * np.finfo(dtype).eps
    assert_compiles(
        with_gradients(f), lambda: rng.normal(size=(2, 3, 3)).astype(dtype), backend, tolerance
    )


def cost(x):
    guarded = np.where(x > 0, x * np.log(x), np.exp(x))
    return np.sum(guarded * wave(x, x[::-1])) + tg.logsumexp(x[[0, 0, 2]]) * np.linalg.norm(x)


def field(x):
    return {"outer": np.outer(np.tanh(x), x), "cost": cost(x)}


TRANSFORMS = {
    "grad": lambda x, v: grad(cost)(x),
    "value_and_grad": lambda x, v: tg.value_and_grad(lambda p: cost(p["x"] * p["v"][0]))(
        {"x": x, "v": (v,)}
    ),
    "vjp": lambda x, v: vjp(lambda y: cost(y) * y, x)[1](v),
    "jvp": lambda x, v: jvp(field, (x,), (v,)),
    "tall jacobian": lambda x, v: jacobian(field)(x),
    "wide jacobian": lambda x, v: jacobian(lambda a, b: (a * b)[:2] * cost(a), (0, 1))(x, v),
    "hessian": lambda x, v: hessian(cost)(x),
    "hvp": hvp(cost),
    "third order": lambda x, v: grad(lambda y: jvp(grad(cost), (y,), (v,))[1] @ y)(x),
    "single reads": lambda x, v: hvp(lambda y: sum(z**3 for z in np.tile(y, 10)))(x, v),
    "unused input": lambda x, v: grad(lambda a, b: cost(a), 1)(x, v),
}


@compiled_backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("f", TRANSFORMS.values(), ids=TRANSFORMS)
def test_every_transform(f, backend):
    rng = np.random.default_rng(0)
    assert_compiles(f, lambda: rng.normal(size=(2, 3)), backend)


@compiled_backends
def test_a_transform_of_a_compiled_function(backend):
    compiled, x = jit(cost, backend), np.array([0.5, 1.0, 2.0])
    for _ in range(3):
        compiled(x)
    assert_allclose(hessian(compiled)(x), hessian(cost)(x))


@compiled_backends
def test_a_gradient_penalty_trains_in_a_compiled_step(backend):
    def train(prepare):
        w = Value([[0.5, -1.0], [2.0, 0.3]])
        optimizer = tg.optim.SGD([w], 0.1)

        def step(x):
            optimizer.zero_grad()
            slope = grad(lambda x: np.tanh(x @ w).sum())(x)
            np.mean((np.linalg.norm(slope, axis=1) - 1) ** 2).backward()
            optimizer.step()

        step = prepare(step)
        for x in np.random.default_rng(0).normal(size=(6, 4, 2)):
            step(x)
        return w.data

    assert_allclose(train(lambda step: jit(step, backend)), train(lambda step: step), rtol=1e-12)
