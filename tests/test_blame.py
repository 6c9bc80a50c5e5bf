"""The culprit is the faulty op and no other, and the slip has the right name."""

import functools
import inspect

import numpy as np
import pytest
from classic_rules import CASES
from mutations import mutant, random_graph

from tinygrad_bp import Value, gradcheck, nn, no_grad, op, relu

RNG = np.random.default_rng(0)
X, SQUARE = RNG.standard_normal((5, 3)), RNG.standard_normal((3, 3))


def here():
    return inspect.currentframe().f_back.f_lineno


def test_mutations_of_builtin_rules():
    for seed in range(200):
        broken = mutant(seed)
        with broken.planted():
            report = gradcheck(broken.f, *broken.inputs)
        assert report.culprit and report.culprit[:2] == (broken.op.name, broken.position), seed


@pytest.mark.parametrize("seed", range(12))
def test_a_cut_in_a_random_graph_blames_no_op(seed):
    f, inputs = random_graph(np.random.default_rng(seed))
    report = gradcheck(lambda x, y: f(x, y) + (x * x.detach()).sum(), *inputs)
    assert (report.status, report.culprit) == ("fail", None)


@pytest.mark.parametrize("sizes", [[3, 4, 4, 2], [3, 70, 70, 2]])
def test_an_op_buried_in_a_network(sizes):
    line, rule = here(), lambda g, out, x: g * (1 - out)
    squash = op(rule, name="squash")(np.tanh)
    net = nn.MLP(sizes, activation=squash, rng=0)
    report = gradcheck(lambda: nn.quadratic_cost(net(X), np.ones((5, 2))), wrt=net)
    assert report.culprit[:4] == ("squash", 0, __file__, line)
    assert f"squash, the rule for input 0, at {__file__}:{line}" in str(report)


def test_the_line_of_a_wrapped_rule():
    line, rule = here(), lambda g, out, x, by: g * by
    assert gradcheck(op(functools.partial(rule, by=3))(np.positive), 1.0).culprit.line == line


@pytest.mark.parametrize(
    ("name", "position", "slip"),
    [
        ("cos_without_minus", 0, "flipped sign"),
        ("tiny_sine_sign_flip", 0, "flipped sign"),
        ("mean_without_1_over_n", 0, "12 times the true gradient (12 is the number of elements"),
        ("squared_error_without_2", 0, "1/2 times"),
        ("saturated_sigmoid_doubled", 0, ": 2 times"),
        ("log10_with_2.3", 0, "1.001124 times"),
        ("matvec_without_transpose", 1, "a transpose of input 0"),
        ("sigmoid_prime_of_z", 0, "input 0 and the output are mixed up"),
        ("exp_ignores_g", 0, "g is ignored"),
        ("multiply_swapped", 0, "swapped inputs"),
        ("gather_overwrites", 0, "only some elements are wrong (2 of 5"),
        ("leaky_relu_without_leak", 0, "where the input is negative"),
        ("masked_sqrt_leaks_nan", 0, "NaN"),
        ("layernorm_without_variance_term", 0, ""),
        ("softmax_diagonal", 0, ""),
    ],
)
@pytest.mark.parametrize("buried", [False, True])
def test_slips(name, position, slip, buried):
    case = next(case for case in CASES if case.name == name)
    faulty = case.op
    found = gradcheck(
        (lambda *x: np.arcsinh(faulty(*x))) if buried else faulty, *case.inputs
    ).culprit
    assert (found.op, found.input) == (name, position)
    assert slip in found.slip and bool(slip) == bool(found.slip)


def test_one_number_is_no_evidence_of_a_factor():
    assert gradcheck(op(lambda g, out, x: g * np.exp(x))(np.sin), 0.3).culprit.slip == ""


@pytest.mark.parametrize(
    ("backprop", "position", "slip"),
    [
        (lambda a, b: (X.T @ X / 5, -2 * b), 1, "flipped sign"),
        (lambda a, b: (X.T @ X, 2 * b), 0, "5 times the true gradient (is 5 the batch size"),
        (lambda a, b: (X.T @ X / 5, 2 * b.T), 1, "transposed"),
        (lambda a, b: (2 * b, X.T @ X / 5), None, "swapped inputs"),
        (lambda a, b: (X.T @ X / 5, 2 * b[0]), 1, ""),
    ],
)
def test_slips_in_hand_written_code(backprop, position, slip):
    def cost(a, b):
        return np.sum(X @ a * X) / 5 + np.sum(b * b)

    found = gradcheck(cost, SQUARE, SQUARE + 1, grad=backprop).culprit
    assert position in (None, found.input) and slip in found.slip
    assert (found.file, found.line) == (__file__, backprop.__code__.co_firstlineno)


def test_a_rule_that_is_wrong_only_for_the_g_it_gets():
    clipped = op(lambda g, out, x: np.clip(g, -5, 5), name="clipped")(np.positive)
    assert gradcheck(lambda x: 100 * clipped(x), X).culprit.op == "clipped"


def test_a_rule_of_the_wrong_shape():
    report = gradcheck(op(lambda g, out, x: g.T, name="turned")(np.positive), X)
    assert report.culprit[:2] == ("turned", 0) and "shape (3, 5)" in report.reason


def test_a_rule_that_raises():
    product = op(lambda g, out, a, b: g @ b.T, lambda g, out, a, b: a @ g, name="product")
    report = gradcheck(lambda w: product(np.matmul)(X, w).sum(), SQUARE)
    assert report.culprit[:2] == ("product", 1) and "raised ValueError" in report.reason


def test_a_long_graph_of_scalars():
    def f(x):
        for _ in range(150):
            x = x * 1.001
        return x * x.detach()

    assert "the last 100 uses" in gradcheck(f, 0.5).notes[0]


def test_one_part_of_a_variadic_op():
    total = op(lambda g, out, *parts: [g, g, -g], variadic=True, name="total")(lambda *x: sum(x))
    assert gradcheck(lambda x, y: total(x, 1.0, y), X, X).culprit[:2] == ("total", 2)


def test_ops_at_awkward_points_are_not_blamed():
    negated = op(lambda g, out, x: -g, name="negated")(np.positive)

    def f(x):
        masked = np.where(x > 0, np.sqrt(x) + np.log(x), 0)
        return masked + 1 / (1 + np.exp(-800 * x)) + relu(x * 0) + np.tanh(30 * x) + x.detach()

    assert gradcheck(f, X).culprit is None
    assert gradcheck(lambda x: f(negated(x)), X).culprit.op == "negated"


def without_gradient(x):
    with no_grad():
        return x * 2


@pytest.mark.parametrize(
    ("cut", "named"),
    [
        (lambda x: x.detach(), ".detach()"),
        (lambda x: x.data, ".data"),
        (lambda x: x.sum().item(), ".item()"),
        (without_gradient, "op 'multiply', which ran under no_grad(),"),
        (
            lambda x: op(None, name="opaque")(np.exp)(x),
            "op 'opaque', which has no rule for input 0,",
        ),
    ],
)
def test_a_cut_graph_is_pointed_out(cut, named):
    other = Value(1.0)
    report = gradcheck(lambda x: np.sin(x) * cut(x) * other.detach(), X)
    assert (report.status, report.culprit) == ("fail", None)
    assert report.notes[0] == "Every op is right on its own." and len(report.notes) == 2
    assert report.notes[1].startswith(f"The graph is cut by {named} at {__file__}:")


def test_a_result_from_before_the_call_is_pointed_out():
    w = Value([1.0, 2.0])
    earlier = np.sin(w)
    assert "from before it was called" in str(gradcheck(lambda: earlier * w, wrt=w))


def test_kinks_that_cancel_are_pointed_out():
    report = gradcheck(lambda x: relu(x) - relu(-x), 0.0)
    assert report.culprit is None and "'relu' is on a kink" in str(report)


hidden_cosine = op(lambda g, out, x: g * np.sin(x), name="inner")(np.cos)
forgets_g = op(lambda g, out, x: 0 * g, name="inner")(np.positive)


@pytest.mark.parametrize(
    ("rule", "culprit", "failing"),
    [
        (lambda g, out, x: g * np.cos(np.asarray(x)), "sine", "x (second order)"),
        (lambda g, out, x: g * np.cos(np.round(x, 13)), "sine", "x (second order)"),
        (lambda g, out, x: g * hidden_cosine(x), "inner", "x (second order)"),
        (lambda g, out, x: forgets_g(g) * np.cos(x), "inner", "forward mode"),
    ],
)
def test_faults_of_the_second_order(rule, culprit, failing):
    sine = op(rule, name="sine")(np.sin)
    assert gradcheck(lambda x: 2 * sine(x), X[0])
    report = gradcheck(lambda x: 2 * sine(x), X[0], order=2)
    assert [row.name for row in report.rows if row.status == "fail"] == [failing]
    assert report.status == "fail" and report.culprit[:2] == (culprit, 0)
