"""Layers, costs and labels."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

from tinygrad_bp import Value, hessian, nn, optim, relu, sigmoid, softmax

pytestmark = pytest.mark.filterwarnings("error")
assert_close = partial(np.testing.assert_allclose, rtol=1e-12, atol=1e-14)


def logistic(z):
    return 1 / (1 + np.exp(-z))


def normalised(z):
    return np.exp(z) / np.exp(z).sum(axis=-1, keepdims=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


# Layers


@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 5, 3), (0, 3)])
def test_linear_is_an_affine_map_of_the_last_axis(shape, rng):
    layer, x = nn.Linear(3, 2, rng=0), rng.normal(size=shape)
    layer.bias.data = [1.0, -2.0]
    assert_close(layer(x).data, x @ layer.weight.data + [1.0, -2.0], strict=True)


@pytest.mark.parametrize("shape", [(3,), (5, 3), (2, 5, 3), (0, 3)])
def test_linear_has_the_gradients_of_its_formula(shape, rng):
    layer, x, g = (
        nn.Linear(3, 2, rng=0),
        Value(rng.normal(size=shape)),
        rng.random((*shape[:-1], 2)),
    )
    layer(x).backward(g)
    samples = list(range(len(shape) - 1))
    assert_close(x.grad, g @ layer.weight.data.T, strict=True)
    assert_close(layer.weight.grad, np.tensordot(x.data, g, (samples, samples)), strict=True)
    assert_close(layer.bias.grad, g.sum(axis=tuple(samples)), strict=True)


def test_linear_names_a_wrong_width():
    with pytest.raises(ValueError, match=r"3 inputs.*\(3, 5\)"):
        nn.Linear(3, 2)(np.ones((3, 5)))


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [("glorot", 0, (2 / 500) ** 0.5), ("he", 0, 0.1), ("normal", 0, 1), ("uniform", 0.5, 12**-0.5)],
)
def test_initial_weights_have_their_textbook_moments(init, mean, deviation):
    layer = nn.Linear(200, 300, init=init, rng=0)
    assert layer.weight.data.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert layer.weight.data.std() == pytest.approx(deviation, rel=0.02)
    assert not layer.bias.data.any()


def test_a_seed_fixes_the_weights_and_layers_still_differ():
    one, same, other = (nn.MLP([3, 3, 3], rng=seed).layers for seed in (0, 0, 1))
    assert one[1].weight.tolist() == same[1].weight.tolist()
    assert one[1].weight.tolist() not in (other[1].weight.tolist(), one[0].weight.tolist())


def test_mlp_applies_its_activation_between_layers_and_its_output_after(rng):
    model, x = nn.MLP([3, 5, 4, 2], activation=np.tanh, output=softmax, rng=0), rng.random((6, 3))
    first, second, third = (layer.weight.data for layer in model.layers)
    logits = np.tanh(np.tanh(x @ first) @ second) @ third
    assert_close(model(x).data, normalised(logits))
    model.output = None
    assert_close(model(x).data, logits)


def test_sequential_mixes_modules_and_ops(rng):
    first, second, x = nn.Linear(3, 4, rng=0), nn.Linear(4, 2, rng=1), rng.normal(size=(5, 3))
    model = nn.Sequential(first, relu, second, np.sin)
    assert_close(model(x).data, np.sin(np.maximum(x @ first.weight.data, 0) @ second.weight.data))
    assert len(model.parameters()) == 4


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: nn.MLP([3]), ValueError, "input size and an output size"),
        (lambda: nn.MLP([3, 0]), ValueError, "positive integers"),
        (lambda: nn.MLP([3, 2.5]), ValueError, "positive integers"),
        (lambda: nn.MLP([3, 2], init="xavier"), ValueError, "glorot"),
        (lambda: nn.MLP([3, 2], activation="relu"), TypeError, "function"),
        (lambda: nn.MLP([3, 2], dtype=int), TypeError, "floating"),
        (lambda: nn.Sequential([relu, relu]), TypeError, "one by one"),
    ],
)
def test_bad_layers_are_refused(build, error, words):
    with pytest.raises(error, match=words):
        build()


def test_parameters_are_found_in_containers_and_listed_once():
    model, shared = nn.Module(), nn.Linear(2, 2, bias=False)
    model.blocks, model.extras = [shared, (shared,)], {"gain": Value(1.0), "tied": shared.weight}
    model.itself, model.cached = model, shared.weight * 2
    assert [name for name, _ in model.named_parameters()] == ["blocks.0.weight", "extras.gain"]


def test_a_shared_layer_is_updated_once_with_both_gradients():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data = [[3.0]]
    model = nn.Sequential(layer, layer)
    model([1.0]).sum().backward()
    optim.SGD(model.parameters() * 2, lr=0.25).step()
    assert layer.weight.item() == 3 - 0.25 * 2 * 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_is_independent(clone):
    model, x = nn.MLP([2, 3, 1], rng=0), [[1.0, 2.0]]
    twin, before = clone(model), model(x).item()
    model.layers[1].weight.data *= 2
    assert twin(x).item() == before != model(x).item()


def test_deltas_reach_frozen_layers_and_leave_gradients_alone(rng):
    model, x, y = nn.MLP([3, 4, 2], rng=0), rng.random((5, 3)), rng.random((5, 2))
    before = nn.deltas(model, x, y)
    assert not any(param.grad.any() for param in model.parameters())
    for param in model.parameters():
        param.requires_grad = False
    for frozen, free in zip(nn.deltas(model, x, y), before, strict=True):
        assert_close(frozen, free, strict=True)


# Costs: each with its sum and its gradient, written out.

COSTS = {
    nn.quadratic_cost: (lambda a, y: 0.5 * (a - y) ** 2, lambda a, y: a - y),
    nn.mse_loss: (lambda a, y: (a - y) ** 2, lambda a, y: 2 * (a - y)),
    nn.binary_cross_entropy: (
        lambda a, y: -y * np.log(a) - (1 - y) * np.log(1 - a),
        lambda a, y: (a - y) / (a * (1 - a)),
    ),
    nn.sigmoid_cross_entropy: (
        lambda z, y: -y * np.log(logistic(z)) - (1 - y) * np.log(logistic(-z)),
        lambda z, y: logistic(z) - y,
    ),
    nn.softmax_cross_entropy: (
        lambda z, y: -y * np.log(normalised(z)),
        lambda z, y: normalised(z) - y,
    ),
}
every_cost = pytest.mark.parametrize("cost", COSTS)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@every_cost
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_costs_and_their_gradients_equal_their_formulas(cost, reduction, rng):
    a, y = rng.uniform(0.1, 0.9, (5, 3)), normalised(rng.normal(size=(5, 3)))
    count = 1 if reduction == "sum" else 15 if cost is nn.mse_loss else 5
    terms, slope = COSTS[cost]
    outputs = Value(a)
    found = cost(outputs, y, reduction=reduction)
    found.backward()
    assert_close(found.item(), terms(a, y).sum() / count)
    assert_close(outputs.grad, slope(a, y) / count)


@every_cost
def test_a_target_that_is_a_value_gets_its_gradient(cost, rng):
    a, y = rng.uniform(0.1, 0.9, (4, 3)), normalised(rng.normal(size=(4, 3)))
    targets, terms = Value(y), COSTS[cost][0]
    cost(a, targets, reduction="sum").backward()
    # Central differences are exact here: each term is at most quadratic in its target.
    assert_close(targets.grad, (terms(a, y + 0.5) - terms(a, y - 0.5)))


@every_cost
def test_costs_keep_float32(cost):
    model = nn.MLP([2, 2], output=np.cos, rng=0, dtype=np.float32)
    found = cost(model(np.full((2, 2), 0.1, np.float32)), np.eye(2))
    found.backward()
    assert {found.dtype, *(p.grad.dtype for p in model.parameters())} == {np.dtype(np.float32)}


@every_cost
@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4, 3), (3,)), ((4, 3), (1, 3))])
def test_costs_never_broadcast(cost, shapes):
    with pytest.raises(ValueError, match="shape"):
        cost(Value(np.full(shapes[0], 0.5)), np.zeros(shapes[1]))


@pytest.mark.parametrize(("outputs", "advice"), [(1, r"y\[:, None\]"), (3, "one_hot")])
def test_a_vector_of_targets_gets_the_advice_that_fits(outputs, advice):
    with pytest.raises(ValueError, match=advice):
        nn.mse_loss(np.zeros((4, outputs)), np.zeros(4))


@every_cost
def test_costs_refuse_an_unknown_reduction_and_an_empty_mean(cost):
    with pytest.raises(ValueError, match="reduction"):
        cost(np.eye(2), np.eye(2), reduction="none")
    with pytest.raises(ValueError, match="empty"):
        cost(np.zeros((0, 2)), np.zeros((0, 2)))


@every_dtype
@pytest.mark.parametrize("cost", [nn.sigmoid_cross_entropy, nn.softmax_cross_entropy])
def test_logit_costs_are_exact_at_1000(cost, dtype):
    z = Value([[1000, -1000], [1000, -1000]], dtype=dtype)
    found = cost(z, [[0, 1], [1, 0]], reduction="sum")
    found.backward()
    assert found.item() == 2000
    assert z.grad.tolist() == [[1, -1], [0, 0]]


@every_dtype
@pytest.mark.parametrize("cost", [nn.quadratic_cost, nn.mse_loss, nn.binary_cross_entropy])
def test_costs_of_a_saturated_sigmoid_stay_finite(cost, dtype):
    z = Value([[1000, -1000], [1000, -1000]], dtype=dtype)
    found = cost(sigmoid(z), [[0, 1], [1, 0]])
    found.backward()
    assert 0 < found.item() < np.inf
    assert np.isfinite(z.grad).all()


def test_labels_and_one_hot_rows_cost_the_same(rng):
    logits, labels = rng.normal(size=(6, 4)), [3, 0, 1, 1, 2, 0]
    by_label, by_row = Value(logits), Value(logits)
    costs = [
        nn.softmax_cross_entropy(by_label, labels),
        nn.softmax_cross_entropy(by_row, np.eye(4)[labels]),
    ]
    for cost in costs:
        cost.backward()
        assert_close(cost.item(), -np.log(normalised(logits)[range(6), labels]).mean())
    assert_close(by_label.grad, by_row.grad)


def test_a_class_can_be_ruled_out_with_minus_infinity():
    z = Value([[0.0, -np.inf, 0.0]])
    cost = nn.softmax_cross_entropy(z, [0])
    cost.backward()
    assert_close(cost.item(), np.log(2))
    assert_close(z.grad, [[-0.5, 0, 0.5]])


def test_a_label_that_is_ruled_out_costs_infinity():
    assert nn.softmax_cross_entropy([[0.0, -np.inf], [0.0, 0.0]], [1, 1]).item() == np.inf


@every_cost
def test_second_derivatives_of_costs_equal_differences_of_their_formulas(cost, rng):
    a, y = rng.uniform(0.2, 0.8, (1, 3)), normalised(rng.normal(size=(1, 3)))
    slope = COSTS[cost][1]
    by_complex_step = [slope(a + 1e-30j * unit, y)[0].imag * 1e30 for unit in np.eye(3)]
    found = hessian(lambda a: cost(a, y, reduction="sum"))(a)
    assert_close(found.reshape(3, 3), by_complex_step)


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan])
def test_a_bad_label_is_named(label):
    for use in (nn.softmax_cross_entropy, nn.accuracy, lambda _, labels: nn.one_hot(labels, 3)):
        with pytest.raises(ValueError, match=f"from 0 to 2, got {label}"):
            use(np.zeros((2, 3)), [0, label])


@pytest.mark.parametrize("cost", list(COSTS)[2:])
@pytest.mark.parametrize("target", [-1.0, 2.0, np.inf])
def test_cross_entropies_refuse_targets_that_are_not_probabilities(cost, target):
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        cost([[0.5, 0.5]], [[target, 0.0]])


def test_binary_cross_entropy_refuses_logits():
    with pytest.raises(ValueError, match="sigmoid_cross_entropy"):
        nn.binary_cross_entropy([[1.5]], [[1.0]])


@pytest.mark.parametrize("cost", [nn.sigmoid_cross_entropy, nn.softmax_cross_entropy])
@pytest.mark.parametrize("output", [sigmoid, softmax])
def test_a_logit_cost_warns_of_a_squashed_input(cost, output):
    with pytest.warns(UserWarning, match="output=None") as caught:
        cost(nn.MLP([2, 2], output=output)(np.eye(2)), np.eye(2))
    assert caught[0].filename == __file__


# Labels


def test_one_hot():
    assert nn.one_hot([2, 0]).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert nn.one_hot(np.uint8([255]), 300).argmax() == 255
    assert nn.one_hot([1], 4, dtype=np.float64).dtype == np.float64
    with pytest.raises(ValueError, match="positive integer"):
        nn.one_hot([0, 1], 2.5)
    with pytest.raises(ValueError, match="got nan"):
        nn.one_hot([0, np.nan])


@pytest.mark.parametrize("labels", [[1, 0, 0], [[1], [0], [0]], [[0, 1], [1, 0], [1, 0]]])
def test_accuracy_takes_labels_columns_and_rows(labels):
    assert nn.accuracy(Value([[0.1, 0.9], [0.8, 0.2], [0.3, 0.7]]), labels) == 2 / 3


def test_accuracy_reads_a_single_output_as_a_probability():
    assert nn.accuracy([[0.9], [0.2], [0.6], [0.4]], [1, 0, 0, 0]) == 0.75
    with pytest.raises(ValueError, match="sigmoid"):
        nn.accuracy([[-3.0], [2.0]], [0, 1])


def test_accuracy_counts_nan_as_wrong_and_refuses_a_mismatch():
    assert nn.accuracy([[np.nan, 0], [1, 0]], [0, 0]) == 0.5
    with pytest.raises(ValueError, match="do not match"):
        nn.accuracy(np.eye(3), [0, 1])


@pytest.mark.parametrize("row", [[1, 1, 0], [0, 0, 0]])
def test_accuracy_refuses_a_row_that_marks_no_single_class(row):
    with pytest.raises(ValueError, match="exactly one class"):
        nn.accuracy([[0.9, 0.1, 0.0]], [row])
