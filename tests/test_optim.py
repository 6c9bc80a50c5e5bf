"""Optimizers, mostly on the cost sum(w ** 4) / 4, whose gradient is w ** 3."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

from tinygrad_bp import Value, optim

pytestmark = pytest.mark.filterwarnings("error")
assert_close = partial(np.testing.assert_allclose, rtol=1e-12, atol=1e-14)

START = np.array([0.9, -0.4, 0.0, 0.2])


def optimized(make, steps=7, dtype=np.float64):
    w = Value(START, dtype=dtype)
    optimizer = make([w])
    for _ in range(steps):
        optimizer.zero_grad()
        ((w**4).sum() / 4).backward()
        optimizer.step()
    return w.data


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("decay", [0, 0.1])
def test_sgd_equals_its_hand_written_update(momentum, decay):
    w, velocity = START, 0
    for _ in range(7):
        velocity = momentum * velocity + w**3 + decay * w
        w = w - 0.1 * velocity
    assert_close(optimized(partial(optim.SGD, lr=0.1, momentum=momentum, weight_decay=decay)), w)


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize(("betas", "eps"), [((0.9, 0.999), 1e-8), ((0.5, 0.7), 0.1)])
def test_adam_equals_its_hand_written_update(betas, eps, decay):
    w, mean, square = START, 0, 0
    for t in range(1, 8):
        g = w**3 + decay * w
        mean = betas[0] * mean + (1 - betas[0]) * g
        square = betas[1] * square + (1 - betas[1]) * g**2
        w = w - 0.02 * mean / (1 - betas[0] ** t) / (np.sqrt(square / (1 - betas[1] ** t)) + eps)
    make = partial(optim.Adam, lr=0.02, betas=betas, eps=eps, weight_decay=decay)
    assert_close(optimized(make), w)


every_optimizer = pytest.mark.parametrize(
    "make", [partial(optim.SGD, momentum=0.5, weight_decay=0.1), optim.Adam], ids=["SGD", "Adam"]
)


@every_optimizer
def test_optimizers_keep_float32(make):
    assert optimized(partial(make, lr=np.float64(0.1)), dtype=np.float32).dtype == np.float32


@every_optimizer
def test_frozen_and_unused_parameters_stay_put(make):
    used, frozen, unused = Value(1.0), Value(2.0), Value(3.0)
    optimizer = make([used, frozen, unused], lr=0.1)
    (used * frozen).backward()
    frozen.requires_grad = False
    optimizer.step()
    assert used.item() < 1
    assert (frozen.item(), unused.item()) == (2, 3)


def test_a_step_uses_the_current_rate_and_an_edited_gradient():
    w = Value([1.0, 1.0])
    optimizer = optim.SGD([w], lr=100)
    (w * [1, 8]).sum().backward()
    np.clip(w.grad, -2, 2, out=w.grad)
    optimizer.lr = 0.25
    optimizer.step()
    assert w.tolist() == [0.75, 0.5]


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda w: optim.SGD([], lr=1), ValueError, "no parameters"),
        (lambda w: optim.SGD(w, lr=1), TypeError, "list"),
        (lambda w: optim.SGD([w * 2], lr=1), TypeError, "result of an op"),
        (lambda w: optim.SGD([w.data], lr=1), TypeError, "Value"),
        (lambda w: optim.SGD([w], lr=-1), ValueError, "lr"),
        (lambda w: optim.SGD([w], lr=np.nan), ValueError, "lr"),
        (lambda w: optim.SGD([w], lr=1, momentum=1), ValueError, "momentum"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), ValueError, "beta2"),
    ],
)
def test_bad_optimizers_are_refused(build, error, words):
    with pytest.raises(error, match=words):
        build(Value([1.0, 2.0]))


def descend(optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum((w**4).sum() / 4 for w in optimizer.params).backward()
        optimizer.step()
    return optimizer.params[0].tolist()


@every_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_carries_on_alone(make, clone):
    optimizer = make([Value(START)], lr=0.1)
    descend(optimizer, 3)
    twin = clone(optimizer)
    assert descend(optimizer, 4) == descend(twin, 4) == optimized(partial(make, lr=0.1)).tolist()


def test_adam_counts_each_parameters_own_steps():
    early, late = Value(1.0), Value(1.0)
    optimizer = optim.Adam([early, late], lr=0.1, eps=0)
    late.requires_grad = False
    descend(optimizer, 5)
    late.requires_grad = True
    descend(optimizer, 1)
    assert_close(late.item(), 0.9)  # Adam's first step is as long as its rate


def test_momentum_can_be_switched_on_and_off():
    w = Value(0.0)
    optimizer, path = optim.SGD([w], lr=1), []
    for momentum in (0, 0.5, 0.5, 0, 0.5):
        optimizer.momentum, w.grad = momentum, -1
        optimizer.step()
        path.append(w.item())
    assert path == [1, 2, 3.5, 4.5, 5.5]


@every_optimizer
def test_a_step_reaches_no_earlier_graph_array_or_gradient(make):
    w = Value([1.0, 2.0])
    cost = (w * w).sum()
    cost.backward()
    weights, gradient = w.data, w.grad
    make([w], lr=0.1).step()
    assert (weights.tolist(), gradient.tolist()) == ([1, 2], [2, 4])
    w.grad = None
    cost.backward()
    assert w.grad.tolist() == [2, 4]


def test_a_step_that_fails_changes_no_parameter():
    class FailsOnScalars(optim.Optimizer):
        def update(self, gradient, memory, lr):
            return lr * gradient / len(gradient)

    vector, scalar = Value([1.0]), Value(1.0)
    (vector * scalar).backward()
    with pytest.raises(TypeError):
        FailsOnScalars([vector, scalar], lr=1).step()
    assert vector.tolist() == [1]


@pytest.mark.parametrize(
    ("name", "setting"), [("lr", np.inf), ("weight_decay", -1), ("betas", (2, 0)), ("eps", -1)]
)
def test_settings_are_checked_when_they_change(name, setting):
    with pytest.raises(ValueError, match="must be at least 0"):
        setattr(optim.Adam([Value(1.0)]), name, setting)
