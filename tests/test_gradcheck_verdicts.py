"""Verdicts at the points where finite differences are hard."""

import numpy as np
import pytest
import rule_cases
from classic_rules import CASES

from tinygrad_bp import Value, gradcheck, nn, op, relu, sigmoid, softmax

DRAWN = [case for seed in range(2) for case in rule_cases.cases(seed) if case.right or not seed]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_classic_rules(case):
    report = gradcheck(case.op, *case.inputs)
    assert report.status == ("pass" if case.correct else "fail"), report
    assert bool(report) is case.correct
    assert (report.culprit and report.culprit.op) == (None if case.correct else case.name)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_classic_rules_written_by_hand(case):
    g = np.random.default_rng(0).uniform(0.5, 1.5, case.forward(*case.inputs).shape)
    report = gradcheck(
        lambda *inputs: np.sum(g * case.forward(*inputs)),
        *case.inputs,
        grad=lambda *inputs: case.vjp(g, case.forward(*inputs), *inputs),
    )
    assert report.status == ("pass" if case.correct else "fail"), report


@pytest.mark.parametrize("case", DRAWN, ids=lambda case: case.name)
def test_drawn_rules(case):
    report = gradcheck(case.op, case.x)
    assert report.status == ("pass" if case.right else "fail"), report


@pytest.mark.parametrize("case", [x for x in rule_cases.cases(2) if x.right], ids=lambda x: x.name)
def test_the_uncertainty_covers_the_true_error(case):
    row = gradcheck(case.op, case.x)[0]
    rounding = 2e-7 * abs(row.analytic) + 1e-14
    assert (abs(row.analytic - row.numeric) <= row.uncertainty + rounding).all()


@pytest.mark.parametrize(
    ("f", "x", "why"),
    [
        (relu, [1.0, 0.0], "kink"),
        (abs, 0.0, "kink"),
        (np.max, [2.0, 2.0, 1.0], "kink"),
        (np.linalg.norm, [0.0, 0.0], "kink"),
        (lambda x: 1e-9 * relu(x - 3) + 1e-9 * x, 3.0, "kink"),
        (relu, np.arange(-2500.0, 2500), "kink"),
        (np.sqrt, [4.0, 0.0], "undefined on one side"),
        (np.cbrt, 0.0, "infinite"),
        (np.log, [1.0, -1.0], "NaN or infinite"),
        (lambda x: x + np.sign(x), 0.0, "jumps"),
        (lambda x: np.sin(x) + 1e17, [1.0, 2.0], "rounding"),
    ],
)
def test_what_differences_cannot_decide(f, x, why):
    report = gradcheck(f, x)
    assert (report.status, bool(report), report.culprit) == ("inconclusive", False, None)
    assert why in report.reason


@pytest.mark.parametrize("seed", range(8))
def test_a_random_function_is_inconclusive(seed):
    rng = np.random.default_rng(seed)
    for f in [lambda x: x * (rng.random(3) < 0.8), lambda x: x + 1e-9 * rng.random()]:
        report = gradcheck(f, [1.0, 2.0, 3.0])
        assert report.status == "inconclusive" and "not deterministic" in report.reason


@pytest.mark.parametrize("undecidable", [0.0, np.nan])
def test_an_undecidable_element_does_not_excuse_the_rest(undecidable):
    doubled = op(lambda g, out, x: 2 * g * (x > 0))(lambda x: np.maximum(x, 0))
    assert gradcheck(doubled, [undecidable, 1.0]).status == "fail"


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: ((x - x.mean()) / x.std()).sum(), [0.3, 1e-9, -2.0]),
        (lambda x: softmax(x).sum() - 1, [0.3, 0.0, -2.0]),
        (lambda x: np.sin(x) ** 2 + np.cos(x) ** 2, [0.3, 40.0]),
        (lambda x: x * 0, [1.0, 2.0]),
        (lambda x: x + np.floor(x), [0.5, 12345.5]),
        (lambda x: x % 1, [0.5, 123456.5]),
        (lambda x: np.where(x > 0, np.sqrt(x), 0), [-1.0, 4.0]),
        (lambda x: softmax(x), [-np.inf, 0.0, 1.0]),
        (lambda x: np.tanh(x.astype(np.float32)).astype(np.float64), [0.3, -1.0]),
        (lambda x: 1 / (1 + np.exp(-x)), [-800.0, 800.0]),
        (sigmoid, [40.0, 700.0]),
        (lambda z: nn.sigmoid_cross_entropy(z, [1, 1, 0]), [25.0, 45.0, -28.0]),
        (lambda z: nn.softmax_cross_entropy(z, [0, 1]), [[30.0, 0.0], [-20.0, 15.0]]),
        (lambda a: nn.binary_cross_entropy(a, [1, 0]), [1 - 1e-9, 1e-12]),
        (np.sin, np.zeros((0, 2))),
    ],
)
def test_right_functions_that_look_wrong(f, x):
    assert (report := gradcheck(f, x)), report


@pytest.mark.parametrize("size", [1000, 40_000])
@pytest.mark.parametrize("error", [1e-5, 0.05])
def test_one_wrong_element_is_found(size, error):
    def rule(g, out, x):
        return g * np.cos(x) * (1 + error * (np.arange(size) == 617))

    report = gradcheck(op(rule)(np.sin), np.random.default_rng(0).uniform(-1, 1, size))
    assert np.flatnonzero(report[0].wrong).tolist() == [617] and report[0].worst == (617,)
    assert ("random directions" in report[0].method) == (size > 2000)


def test_tiny_gradients_in_a_large_tensor_are_not_drowned():
    x = np.random.default_rng(0).standard_normal(5000)
    x[::1000] = -30
    wrong_in_the_tail = op(lambda g, out, x: g * out * (1 + (x < -20)))(np.exp)
    report = gradcheck(wrong_in_the_tail, x)
    assert report.status == "fail" and x[report[0].worst] == -30
    assert gradcheck(np.exp, x)


def test_a_constant_rounded_to_float32_is_no_fault():
    log10 = op(lambda g, out, x: g / (x * float(np.float32(np.log(10)))))(np.log10)
    assert gradcheck(log10, [0.5, 2.0]) and gradcheck(log10, np.linspace(1, 2, 3000))


@pytest.mark.parametrize("activation", [sigmoid, relu, np.tanh])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sizes", [[4, 6, 5, 3], [100, 40, 3]])
def test_networks(activation, dtype, sizes):
    rng = np.random.default_rng(1)
    net = nn.MLP(sizes, activation=activation, output=None, rng=rng, dtype=dtype)
    x, labels = rng.standard_normal((8, sizes[0])).astype(dtype), rng.integers(0, 3, 8)
    x[:, 0] = 0
    assert (report := gradcheck(lambda: nn.softmax_cross_entropy(net(x), labels), wrt=net)), report


def test_a_unit_a_hair_from_its_kink():
    w = Value([1.0, -1.0 + 1e-9])
    assert gradcheck(lambda: np.tanh(relu(w.sum()) + w[0]), wrt=w)
