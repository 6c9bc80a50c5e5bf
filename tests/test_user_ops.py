"""An op that a user adds is the equal of a built-in one."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_bp import RuleError, Value, grad, hessian, jacobian, jvp, nn, op, sigmoid, vjp
from tinygrad_bp.core.registry import NUMPY

special = pytest.importorskip("scipy.special")


@op(lambda g, out, x, y: g * x / out, lambda g, out, x, y: g * y / out, broadcasts=True)
def radius(x, y):
    """The distance from the origin."""
    return np.sqrt(x * x + y * y)


@op(lambda g, out, *xs: [g * out / x for x in xs], variadic=True, broadcasts=True)
def product(*xs):
    return np.prod(np.broadcast_arrays(*xs), axis=0)


@op(lambda g, out, x, slope: g * np.where(x > 0, 1, slope))
def leaky(x, slope=0.25):
    return np.where(x > 0, x, slope * x)


erf = op(lambda g, out, x: g * 2 / np.sqrt(np.pi) * np.exp(-x * x))(special.erf)
gammaln = op(lambda g, out, x: g * special.digamma(x))(special.gammaln)


@pytest.fixture
def registry():
    before = dict(NUMPY)
    yield
    NUMPY.clear()
    NUMPY.update(before)


@pytest.mark.parametrize(
    ("ours", "composed"),
    [
        (radius, lambda x, y: np.sqrt(x * x + y * y)),
        (lambda x, y: product(x, 2, y, x), lambda x, y: 2 * x * x * y),
    ],
)
def test_one_definition_gives_broadcasting_and_every_transform(ours, composed):
    x, y = np.array([[1.0], [2.0]]), np.array([3.0, 4.0, 5.0])
    for transform in (jacobian, hessian):
        found, expected = (transform(f, (0, 1))(x, y) for f in (ours, composed))
        for a, b in zip(found, expected, strict=True):
            for block, wanted in zip(a, b, strict=True):
                assert_allclose(block, wanted, atol=1e-14)
    assert_allclose(jvp(ours, (x, y), (x, -y)), jvp(composed, (x, y), (x, -y)))


def test_a_subclass_of_value_is_a_value():
    class Parameter(Value):
        pass

    cotangent = Parameter(2.0)
    vjp(leaky, -1.0)[1](cotangent)[0].backward()
    assert cotangent.grad == 0.25


def test_an_op_is_also_a_plain_function():
    assert radius(3, 4) == 5 and type(radius([3.0], 4)) is np.ndarray
    assert radius(Value([3.0], dtype=np.float32), 4).dtype == np.float32
    assert (repr(radius), radius.__doc__) == ("<op radius(x, y)>", "The distance from the origin.")


def test_rules_get_the_defaults_of_the_forward():
    assert (grad(leaky)(-1.0), grad(lambda x: leaky(x, slope=0.5))(-1.0)) == (0.25, 0.5)


def test_an_input_without_a_rule_keeps_its_dtype_and_gets_no_gradient():
    pick = op(lambda g, out, x, at: g * (np.arange(len(x)) == at), None)(lambda x, at: x[at])
    assert grad(lambda x: pick(x, 1))([5.0, 6.0]).tolist() == [0, 1]
    gate = op(lambda g, out, x, y: g * y, None)(lambda *args: args[0] * args[1])
    assert grad(gate, (0, 1))(2.0, 3.0) == (3, 0)


def test_a_foreign_forward_has_derivatives_of_any_order():
    slope = 2 / np.sqrt(np.pi) / np.e
    assert_allclose([f(1.0) for f in (grad(erf), hessian(erf))], [slope, -2 * slope])
    assert_allclose(grad(hessian(erf))(1.0), 2 * slope)


def test_a_foreign_rule_gives_first_derivatives_in_both_modes():
    t = np.array([1.0, 2.0, 3.0])
    assert_allclose(jacobian(lambda p: gammaln(p * t))(2.0), t * special.digamma(2 * t))
    assert jvp(gammaln, (2.0,), (1.0,))[1] == grad(gammaln)(Value(2.0)).item() == special.digamma(2)
    assert_allclose(grad(lambda w: grad(lambda x: w * gammaln(x))(2.0))(1.0), special.digamma(2))


def by_assignment(g, out, x):
    found = np.zeros(x.shape)
    found[...] = 2 * g * x
    return found


def by_type(g, out, x):
    assert isinstance(x, np.ndarray)
    return 2 * g * x


@pytest.mark.parametrize(
    "rule",
    [
        by_assignment,
        by_type,
        lambda g, out, x: 2 * g * np.asarray(x),
        lambda g, out, x: 2 * g * x.item(),
        lambda g, out, x: 2 * g * np.array(x.tolist()),
        lambda g, out, x: 2 * g * np.median(x),
        lambda g, out, x: 2 * np.vectorize(float)(g) * x,
    ],
)
@pytest.mark.parametrize(
    "second",
    [
        hessian,
        lambda f: lambda x: jvp(grad(f), (x,), (x,)),
        lambda f: grad(lambda x: jvp(f, (x,), (np.ones(1),))[1]),
        lambda f: grad(lambda x: jacobian(lambda y: f(y) * np.ones(3))(x).sum()),
        lambda f: lambda x: grad(f)(Value(x)).backward(),
    ],
)
def test_a_rule_for_arrays_alone_never_gives_a_silent_zero(rule, second):
    square = op(rule, name="my_square")(lambda x: x * x)
    x = np.array([3.0])
    assert jacobian(lambda x: square(x) * np.ones(2))(x).tolist() == [[6], [6]]
    with pytest.raises(RuleError, match="my_square"):
        second(lambda x: square(x).sum() ** 2)(x)


def test_numpy_functions_can_be_taught(registry):
    op(lambda g, out, x: g * out * (1 - out), numpy=special.expit)(special.expit)
    op(lambda g, out, x, decimals=0: g, numpy=np.round)(np.round)
    op(
        lambda g, out, a, v, mode: np.correlate(g, v, "valid"),
        lambda g, out, a, v, mode: np.correlate(g, a, "valid"),
        numpy=np.convolve,
    )(np.convolve)
    assert (grad(special.expit)(0.0), hessian(special.expit)(0.0)) == (0.25, 0)
    assert grad(lambda x: np.round(x, 1) * x.round() + np.round(x, decimals=1))(2.26) == 5.3
    assert grad(lambda v: np.convolve([1, 2, 3], v, "full").sum())([1.0, 1.0]).tolist() == [6, 6]


def test_foreign_code_may_reuse_its_buffers():
    result, gradient = np.zeros(2), np.zeros(2)
    square = op(lambda g, out, x: np.multiply(2 * g, x, out=gradient))(
        lambda x: np.multiply(x, x, out=result)
    )
    a, b = Value([1.0, 2.0]), Value([3.0, 4.0])
    (square(a) * square(b)).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([18, 64], [6, 32])


def scale_in_place(x, *_):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("rule", "forward", "message"),
    [
        (scale_in_place, lambda x: 2 * x, "in place"),
        (lambda g, out, x: 2 * g, scale_in_place, "in place"),
        (lambda g, out, x: None, lambda x: x, "None"),
        (lambda g, out, x: (g,), lambda x: x, "not an array"),
        (lambda g, out, x: g, lambda x: None, "one array"),
        (lambda g, out, x: g, lambda x: (x, x), "one array"),
        (lambda g, out, x: g, lambda x: x * Value(2.0), "inputs alone"),
    ],
)
def test_slips_in_a_definition_name_the_op(rule, forward, message):
    x = Value([1.0, 2.0])
    with pytest.raises((TypeError, ValueError), match=f"'slip'.*{message}"):
        op(rule, name="slip")(forward)(x).sum().backward()
    assert x.tolist() == [1, 2]


def test_slips_in_a_call_name_the_cause():
    with pytest.raises(TypeError, match="radius takes 2"):
        radius(Value(1.0))
    with pytest.raises(TypeError, match="leaky.*by position"):
        leaky(Value(1.0), slope=Value(0.1))
    with pytest.raises(TypeError, match="bare @op"):
        op(lambda x: x)(Value(1.0))
    with pytest.raises(RuleError, match="list of 2"):
        grad(op(lambda g, out, *xs: [g], variadic=True)(np.add))(1.0, 2.0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
@pytest.mark.parametrize("activation", [leaky, erf, sigmoid, np.tanh])
def test_models_with_ops_can_be_copied(clone, activation):
    net, x = nn.MLP([2, 3, 1], activation=activation, rng=0), np.ones((1, 2))
    twin = clone(net)
    twin(x).sum().backward()
    assert twin.activation is activation and twin(x) == net(x)
    assert twin.layers[0].weight.grad.any() and not net.layers[0].weight.grad.any()


SWEEP = """
import joblib, numpy as np
from tinygrad_bp import nn, op

@op(lambda g, out, x: g * np.cos(x))
def wave(x):
    return np.sin(x)

def step(net, rate):
    net(np.ones(400)).sum().backward()
    for p in net.parameters():
        p.data -= rate * p.grad
    return net

net = nn.MLP([400, 400, 1], activation=wave, rng=0)  # large enough for joblib to map its memory
far = joblib.Parallel(2)(joblib.delayed(step)(net, rate) for rate in (0.1, 0.2))[1]
near = step(net, 0.2)
assert far.activation is wave
assert np.allclose(far.layers[0].weight.data, near.layers[0].weight.data, rtol=1e-12, atol=1e-15)
"""


def test_joblib_runs_a_sweep_over_the_ops_of_a_script():
    pytest.importorskip("joblib")
    subprocess.run([sys.executable, "-c", SWEEP], check=True, cwd=Path(__file__).parent.parent)
