"""Automatic gradients against the formulas of backpropagation, on every back end."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import hand_formulas
import numpy as np
import pytest
from backends import all_backends
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_bp
from tinygrad_bp import Value, nn, optim, sigmoid

assert_close = partial(np.testing.assert_allclose, rtol=1e-12, atol=1e-13, strict=True)
seeds = st.integers(0, 2**32 - 1)


@dataclass
class Problem:
    sizes: list
    samples: int
    bias: bool
    reduction: str
    scale: float
    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        draw = partial(rng.normal, 0, self.scale)
        self.network = [
            (draw((inputs, outputs)), draw(outputs) if self.bias else None)
            for inputs, outputs in zip(self.sizes, self.sizes[1:], strict=False)
        ]
        self.x = rng.normal(size=(self.samples, self.sizes[0]))
        self.y = rng.random((self.samples, self.sizes[-1]))
        self.loss = partial(nn.quadratic_cost, reduction=self.reduction)


problems = st.builds(
    Problem,
    sizes=st.lists(st.integers(1, 19), min_size=2, max_size=5),
    samples=st.integers(1, 11),
    bias=st.booleans(),
    reduction=st.sampled_from(["mean", "sum"]),
    scale=st.sampled_from([0.5, 0.0, 0.01, 2.0]),
    seed=seeds,
)


def model_of(network):
    sizes = [len(network[0][0]), *(np.shape(weights)[1] for weights, _ in network)]
    model = nn.MLP(sizes, bias=network[0][1] is not None)
    for layer, (weights, bias) in zip(model.layers, network, strict=True):
        layer.weight.data = weights
        if bias is not None:
            layer.bias.data = bias
    return model


def on(backend, function):
    return function if backend == "eager" else tinygrad_bp.jit(function, backend=backend)


def assert_same_weights(model, network):
    for layer, (weights, bias) in zip(model.layers, network, strict=True):
        assert_close(layer.weight.data, weights)
        if bias is not None:
            assert_close(layer.bias.data, bias)


def compare_gradients(problem, backend):
    model = model_of(problem.network)

    def backpropagate(x, y):
        model.zero_grad()
        a, weighted_inputs = x, []
        for layer in model.layers:
            weighted_inputs.append(layer(a))
            a = sigmoid(weighted_inputs[-1])
        cost = problem.loss(a, y)
        cost.backward()
        return cost, [z.grad for z in weighted_inputs]

    run = on(backend, backpropagate)
    for shift in (2, 1, 0):  # the first two calls of a jitted function are its traces
        cost, errors = run(problem.x + shift, problem.y)

    by_hand = hand_formulas.backpropagate(problem.network, problem.x, problem.y, problem.reduction)
    assert_close(cost.item(), by_hand[0])
    for layer, found, error, gradients in zip(model.layers, errors, *by_hand[1:], strict=True):
        assert_close(found, error)
        assert_close(layer.weight.grad, gradients[0])
        if problem.bias:
            assert_close(layer.bias.grad, gradients[1])


def compare_training(problem, backend, batch_size, epochs=4, rate=0.3):
    model = model_of(problem.network)
    history = nn.fit(
        model,
        problem.x,
        problem.y,
        loss=problem.loss,
        optimizer=optim.SGD(model.parameters(), lr=rate),
        epochs=epochs,
        batch_size=batch_size,
        rng=problem.seed,
        backend=backend,
    )
    batches = hand_formulas.shuffled_batches(problem.x, problem.y, batch_size, epochs, problem.seed)
    assert history.backend == backend
    assert_same_weights(
        model, hand_formulas.descend(problem.network, batches, rate, problem.reduction)[0]
    )


@all_backends
@settings(max_examples=15)
@given(problem=problems)
def test_every_error_and_gradient_equals_its_formula(backend, problem):
    compare_gradients(problem, backend)


@settings(max_examples=40)
@given(problem=problems)
def test_deltas_equal_their_formula(problem):
    found = nn.deltas(model_of(problem.network), problem.x, problem.y, loss=problem.loss)
    errors = hand_formulas.backpropagate(problem.network, problem.x, problem.y, problem.reduction)[
        1
    ]
    for delta, error in zip(found, errors, strict=True):
        assert_close(delta, error)


@all_backends
@settings(max_examples=8)
@given(inputs=st.integers(1, 9), seed=seeds)
def test_the_perceptron_equals_its_formula(backend, inputs, seed):
    rng = np.random.default_rng(seed)
    weights, bias = rng.normal(size=inputs), rng.normal()
    w, b = Value(weights), Value(bias)

    def backpropagate(x, y):
        w.grad = b.grad = None
        (0.5 * (sigmoid(x @ w + b) - y) ** 2).backward()

    run = on(backend, backpropagate)
    for _ in range(4):
        x, y = rng.normal(size=inputs), rng.random()
        run(x, y)
        a = 1 / (1 + np.exp(-(x @ weights + bias)))
        assert_close(w.grad, (a - y) * a * (1 - a) * x)
        assert_close(b.grad, (a - y) * a * (1 - a))


@all_backends
@settings(max_examples=10)
@given(problem=problems, updates=st.integers(3, 12))
def test_a_loop_of_steps_equals_the_hand_written_loop(backend, problem, updates):
    model = model_of(problem.network)
    optimizer = optim.SGD(model.parameters(), lr=0.3)

    def step(x, y):
        optimizer.zero_grad()
        cost = problem.loss(model(x), y)
        cost.backward()
        optimizer.step()
        return cost

    run, batches = on(backend, step), [(problem.x, problem.y)] * updates
    costs = [run(x, y).item() for x, y in batches]
    network, by_hand = hand_formulas.descend(problem.network, batches, 0.3, problem.reduction)
    assert_close(costs, by_hand)
    assert_same_weights(model, network)


@all_backends
@settings(max_examples=10)
@given(problem=problems, batch_size=st.integers(1, 12))
def test_fit_equals_the_hand_written_loop(backend, problem, batch_size):
    compare_training(problem, backend, batch_size)


@all_backends
def test_the_3_4_1_network_reaches_its_known_costs(backend):
    x = np.array([[0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 0], [1, 0, 1]])
    y = np.array([[0], [1], [0], [1], [1]])
    model = nn.MLP([3, 4, 1], bias=False, init="uniform", rng=0)
    loss = partial(nn.quadratic_cost, reduction="sum")
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    history = nn.fit(model, x, y, loss=loss, optimizer=optimizer, epochs=50_000, backend=backend)
    assert history.loss[0] == pytest.approx(0.6978900562067298, rel=1e-14, abs=0)
    assert loss(model(x), y).item() == pytest.approx(1.666555621950e-4, rel=1e-10, abs=0)


@all_backends
def test_mazurs_example(backend):
    model = model_of(
        [([[0.15, 0.25], [0.20, 0.30]], 0.35), ([[0.40, 0.50], [0.45, 0.55]], 0.60)],
    )
    for layer in model.layers:
        layer.bias.requires_grad = False
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    x, y = [[0.05, 0.10]], [[0.01, 0.99]]
    history = nn.fit(model, x, y, optimizer=optimizer, epochs=1, backend=backend)

    to_the_printed_digits = partial(np.testing.assert_allclose, rtol=0, atol=5e-9)
    first, second = model.layers
    to_the_printed_digits(history.loss, [0.298371109])
    to_the_printed_digits(first.weight.data, [[0.149780716, 0.24975114], [0.19956143, 0.29950229]])
    to_the_printed_digits(
        second.weight.data, [[0.35891648, 0.511301270], [0.408666186, 0.561370121]]
    )
    assert (first.bias.tolist(), second.bias.tolist()) == ([0.35, 0.35], [0.60, 0.60])


@all_backends
@pytest.mark.parametrize(
    "broken",
    [lambda g, out, x: g * out * (1 + out), lambda g, out, x: g * out * (1 - out) * (1 + 1e-8)],
    ids=["a wrong sign", "off in the eighth digit"],
)
def test_a_broken_rule_fails_the_comparisons(backend, broken, monkeypatch):
    problem = Problem([3, 4, 2], samples=6, bias=True, reduction="sum", scale=1.0, seed=0)
    compare_gradients(problem, backend)
    compare_training(problem, backend, batch_size=3)
    monkeypatch.setattr(sigmoid, "rules", (broken,))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare_gradients(problem, backend)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare_training(problem, backend, batch_size=3)


def test_the_manual_shows_the_current_source_of_the_3_4_1_step_and_it_is_right(capsys):
    page = Path(__file__).parent.parent / "docs" / "backpropagation.md"
    *script, shown = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    scope = {"__name__": "page"}
    exec("\n".join(script), scope)
    assert capsys.readouterr().out.strip() == shown.strip()

    exec(shown, scope)
    problem = Problem([3, 4, 1], samples=5, bias=False, reduction="sum", scale=1.0, seed=0)
    (first, _), (second, _) = problem.network
    cost, new_first, _, new_second, _ = scope["step"](problem.x, problem.y, first, second, 0.1)
    network, costs = hand_formulas.descend(problem.network, [(problem.x, problem.y)], 0.1, "sum")
    assert_close(cost, costs[0])
    assert_close(new_first, network[0][0])
    assert_close(new_second, network[1][0])
