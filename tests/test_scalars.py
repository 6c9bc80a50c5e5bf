"""Code in the style of micrograd: one Value a number."""

import copy
import math
import operator
import pickle
import random

import numpy as np
import pytest

from tinygrad_bp import Value


def test_an_expression_with_every_operator():
    a, b = Value(3), Value(-2.0)
    c = a * b + a**2  # 3
    c += c  # 6
    c -= 1 - b  # 3
    c *= (-b).relu() + b.relu()  # 6
    c /= 2
    d = sum([c, 12 / a, 2**b])
    d.backward()
    # c = (2ab + 2a² - 1 + b)(-b) / 2
    assert d.data == 7.25
    assert a.grad == pytest.approx(8 - 12 / 9)
    assert b.grad == pytest.approx(7 - 1.5 + math.log(2) / 4)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "mod"])
@pytest.mark.parametrize(
    "other", [2, 2.5, True, np.float32(2), np.int64(2), Value(2.5), Value(2.5, requires_grad=False)]
)
@pytest.mark.parametrize("reflected", [False, True])
def test_the_short_cut_for_scalars_agrees_with_arrays(name, other, reflected):
    found = []
    for x in (Value(1.7), Value([1.7])):
        y = copy.copy(other)
        out = getattr(operator, name)(*((y, x) if reflected else (x, y)))
        out.backward()
        found.append([out.item(), x.grad.item(), getattr(y, "grad", None) or 0])
        assert out.dtype == x.grad.dtype == np.float64
    assert found[0] == pytest.approx(found[1], rel=1e-14)


def test_a_network_of_scalars_learns_xor():
    draw = random.Random(1).uniform
    hidden = [[Value(draw(-1, 1)) for _ in range(3)] for _ in range(8)]
    last = [Value(draw(-1, 1)) for _ in range(9)]

    def neuron(weights, inputs):
        return sum((w * x for w, x in zip(weights[1:], inputs, strict=True)), weights[0])

    def net(x):
        return neuron(last, [neuron(weights, x).relu() for weights in hidden])

    samples = {(0, 0): -1, (0, 1): 1, (1, 0): 1, (1, 1): -1}
    params = [*sum(hidden, []), *last]
    for _ in range(200):
        loss = sum((net(x) - y) ** 2 for x, y in samples.items()) * (1 / 4)
        for p in params:
            p.grad = 0
        loss.backward()
        for p in params:
            p.data -= 0.1 * p.grad
    assert loss.data < 1e-3


def test_data_and_grad_are_floats():
    x = Value(2)
    assert x.grad == 0
    x.grad += 1
    x.data += 1
    x.label = "x"
    (x * x).backward()
    assert isinstance(x.data, float) and isinstance(x.grad, float)
    assert (x.data, x.grad, x.label) == (3, 7, "x")


def test_augmented_assignment_leaves_the_old_value_alone():
    total = start = Value(1.0)
    total += 2
    total -= 1
    assert (start.data, total.data) == (1, 2)


def test_values_compare_by_number_and_hash_by_identity():
    a, b, c = Value(1.0), Value(1.0), Value(5.0)
    assert a == b and a < c and max([a, c, b]) is c and len({a, b}) == 2


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))]
)
def test_a_copy_of_a_leaf_is_independent(clone):
    x = Value([1.0, 2.0], name="x")
    x.sum().backward()
    y = clone(x)
    y.data[0] = 5
    (y * y).sum().backward()
    assert (y.name, y.grad.tolist(), x.grad.tolist(), x.tolist()) == ("x", [11, 5], [1, 1], [1, 2])
    with pytest.raises(TypeError, match="detach"):
        clone(x * 2)
