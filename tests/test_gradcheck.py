"""What gradcheck takes, what it leaves alone, and what its report holds."""

import math
import tracemalloc
import warnings
from itertools import count

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from tinygrad_bp import Value, detect_anomaly, grad, gradcheck, jit, nn, no_grad, op, sigmoid

X = np.random.default_rng(0).standard_normal((5, 3))
Y = nn.one_hot([0, 1, 1, 0, 1], 2)
wrong_sine = op(lambda g, out, x: -g * np.cos(x), name="wrong_sine")(np.sin)


def statuses(report):
    return {row.name: row.status for row in report.rows}


def test_the_numbers_are_the_gradient():
    x = np.array([[0.5, 1.0], [2.0, 3.0]])
    report = gradcheck(lambda a, b: (np.sin(a) * b).sum(), x, 2.0)
    np.testing.assert_allclose(report["a"].analytic, 2 * np.cos(x), rtol=1e-15)
    assert (abs(report["a"].numeric - 2 * np.cos(x)) <= report["a"].uncertainty).all()
    assert report["a"].uncertainty.max() < 1e-6
    assert report[1].numeric == pytest.approx(np.sin(x).sum())


def test_nests_in_and_out():
    def f(p, mode):
        return {"one": p["w"] * p["rest"][0], mode: [wrong_sine(p["rest"][1]), 3.0]}

    report = gradcheck(f, {"w": [1.0, 2.0], "rest": (2.0, np.ones(3))}, "two")
    assert statuses(report) == {"p.w": "pass", "p.rest[0]": "pass", "p.rest[1]": "fail"}


@pytest.mark.parametrize("labels", [np.array([0, 2, 1, 1, 0]), [0, 2, 1, 1, 0]])
def test_labels_are_left_as_they_are(labels):
    report = gradcheck(nn.softmax_cross_entropy, X, labels)
    assert report and statuses(report) == {"z": "pass", "y": "skipped"}


def test_integers_are_checked_where_they_can_be():
    assert statuses(gradcheck(lambda x, y: x * wrong_sine(y), [1.0], 4))["y"] == "fail"
    assert gradcheck(wrong_sine, np.arange(3)).status == "fail"
    assert statuses(gradcheck(lambda x, n: x**n, [-1.0], 3)) == {"x": "pass", "n": "skipped"}
    assert gradcheck(lambda x, n: sum(x**k for k in range(n)), 2.0, 3)
    assert gradcheck(lambda x, mask: x[mask], X, X > 0)


def test_tables_are_arrays():
    assert gradcheck(np.tanh, pd.DataFrame(X))[0].analytic.shape == X.shape


def test_an_input_without_a_rule_is_skipped():
    scale = op(lambda g, out, x, by: g * by, None)(lambda x, by: x * by)
    assert statuses(gradcheck(scale, [1.0, 2.0], 3.0)) == {"x": "pass", "by": "skipped"}


def test_an_unused_input_passes_with_a_note():
    report = gradcheck(lambda x, unused: x * x, 1.0, [2.0, 3.0])
    assert report and "does not depend on unused" in str(report)


def test_a_model_is_reported_by_parameter_name():
    net = nn.MLP([3, 4, 2], activation=wrong_sine, rng=0)
    net.layers[0].bias.requires_grad = False
    assert statuses(gradcheck(lambda: nn.quadratic_cost(net(X), Y), wrt=net)) == {
        "layers.0.weight": "fail",
        "layers.0.bias": "skipped",
        "layers.1.weight": "pass",
        "layers.1.bias": "pass",
    }


def test_the_forms_of_wrt():
    w, b = Value([1.0, 2.0], name="w"), Value(3.0)
    for wrt, names in [(w, ["w"]), ([w, b, w], ["w", "wrt[1]"]), ({"bias": b}, ["bias"])]:
        assert list(statuses(gradcheck(lambda x: w * x + b, 2.0, wrt=wrt))) == names
    assert gradcheck(lambda: w * b, wrt=(value for value in [w, b]))


def test_a_parameter_passed_as_an_input_is_varied_in_the_model():
    net = nn.MLP([3, 4, 2], activation=wrong_sine, rng=0)
    assert gradcheck(lambda w: net(X), net.layers[0].weight).status == "fail"
    assert gradcheck(lambda model: model(X), net).status == "fail"


@pytest.mark.parametrize("fails_at", [None, 0, 1, 7])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_nothing_is_changed(fails_at, error):
    net, calls = nn.MLP([3, 2], rng=0, dtype=np.float32), count()
    nn.quadratic_cost(net(X.astype(np.float32)), Y).backward()
    weight, bias = net.parameters()
    held, held_grad = weight.data, weight.grad
    before = [(x.data.copy(), x.grad.copy()) for x in (weight, bias)]

    def f():
        if fails_at is not None and next(calls) >= fails_at:
            raise error("stop")
        cost = nn.quadratic_cost(net(X), Y)
        cost.backward()
        return cost

    if fails_at is None:
        assert gradcheck(f, wrt=net)
    else:
        with pytest.raises(error, match="stop"):
            gradcheck(f, wrt=net)
    assert weight.data is held and weight.grad is held_grad
    for value, (data, gradient) in zip((weight, bias), before, strict=True):
        np.testing.assert_array_equal(value.data, data, strict=True)
        np.testing.assert_array_equal(value.grad, gradient, strict=True)


def test_hand_written_code_may_change_its_arguments():
    def cost(w):
        w *= 2
        return w @ w

    def backprop(w):
        w *= 8
        return w

    w = np.array([1.0, 2.0])
    assert gradcheck(cost, w, grad=backprop) and w.tolist() == [1, 2]


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x,), lambda x: [x], list])
@pytest.mark.parametrize("w", [[1.0, 2.0], [3.0]])
def test_one_hand_written_gradient_comes_bare_or_packed(pack, w):
    assert gradcheck(lambda w: w @ w, w, grad=lambda w: pack(2 * w))


def test_hand_written_gradients_of_nests_and_data():
    def cost(weights, x):
        return float(np.sum(x @ weights[0] + weights[1]))

    def backprop(weights, x):
        return [x.sum(axis=0), 5], None

    report = gradcheck(cost, [np.ones(3), np.float32(1)], X, grad=backprop)
    assert statuses(report) == {"weights[0]": "pass", "weights[1]": "pass", "x": "skipped"}
    assert gradcheck(lambda ws: ws[0] @ ws[0], [np.ones(2)], grad=lambda ws: [2 * ws[0]])
    assert gradcheck(math.log, 1e-3, grad=lambda x: 1 / x)
    assert "their sum" in str(gradcheck(np.sin, X, grad=np.cos))


def test_hand_written_gradients_of_a_model():
    net = nn.Linear(3, 1, rng=0)
    for slope, status in [(5.0, "pass"), (1.0, "fail")]:
        gradients = X.sum(axis=0)[:, None], np.array([slope])
        report = gradcheck(lambda: net(X).sum(), wrt=net, grad=lambda found=gradients: found)
        assert report.status == status


def test_second_order_and_forward_mode():
    report = gradcheck(lambda w: sigmoid(X @ w), [0.1, 0.2, 0.3], order=2)
    assert statuses(report) == {"w": "pass", "w (second order)": "pass", "forward mode": "pass"}
    net = nn.MLP([3, 4, 2], rng=0, dtype=np.float32)
    assert gradcheck(lambda: nn.quadratic_cost(net(X), Y), wrt=net, order=2)
    assert gradcheck(lambda x: 2 * x, X, order=2)


def test_functions_that_differentiate_or_compile():
    assert gradcheck(grad(lambda x: np.tanh(x).sum()), X)
    assert gradcheck(jit(lambda x: wrong_sine(x) * x), X).culprit.op == "wrong_sine"


def test_the_surrounding_mode_makes_no_difference():
    with warnings.catch_warnings(), np.errstate(all="raise"), no_grad(), detect_anomaly():
        warnings.simplefilter("error")
        assert gradcheck(np.log, [1e-8, 1.0], order=2)
        assert gradcheck(wrong_sine, 1.0).culprit


def test_the_same_rng_gives_the_same_report():
    x = np.linspace(0, 1, 3000)
    first, again, other = (gradcheck(wrong_sine, x, rng=rng)[0].wrong.tolist() for rng in (1, 1, 2))
    assert first == again != other


def test_large_inputs_take_few_calls_and_no_jacobian():
    net, calls = nn.MLP([784, 30, 10], rng=0), count()
    x = np.random.default_rng(0).random((10, 784))
    assert gradcheck(lambda: (next(calls), net(x))[1], wrt=net)
    assert next(calls) < 600
    x = np.linspace(0.1, 1, 50_000)
    tracemalloc.start()
    report = gradcheck(np.sin, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report and peak < 60 * x.nbytes


def test_the_report_fits_one_screen_and_keeps_the_failure():
    values = {f"<b>{at}": Value(float(at)) for at in range(60)}
    report = gradcheck(lambda: sum(values.values()) + wrong_sine(values["<b>41"]), wrt=values)
    lines = str(report).splitlines()
    assert len(lines) <= 20 and "50 more" in str(report) and len(report.rows) == 60
    assert lines[0] == "gradcheck: FAIL" and any("<b>41" in x and "fail" in x for x in lines)
    assert f"analytic {1 - np.cos(41):.9g}, numeric {1 + np.cos(41):.9g} +/- " in str(report)
    page = report._repr_html_()
    assert "&lt;b&gt;41" in page and "<b>41" not in page and "wrong_sine" in page


@pytest.mark.parametrize("f", [np.exp, wrong_sine])
def test_the_plot_shows_the_v_and_the_wrong_elements(f):
    report = gradcheck(lambda a, b: f(a) + b, X, 1.0)
    steps, first, second = report.plot()
    from_numeric, from_analytic = (line.get_ydata() for line in steps.lines)
    if report:
        assert len(first.collections) == 1
    else:
        assert np.nanmin(from_analytic) > 1e-3
        assert np.nanmin(from_numeric) < 1e-6 * min(from_numeric[0], from_numeric[-1])
        assert len(first.collections[-1].get_offsets()) == X.size
    steps.figure.canvas.draw()
    own = pyplot.subplots()[1]
    assert report.plot(own) == [own]
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradcheck(Value(1.0)), "takes functions"),
        (lambda: gradcheck(lambda: 1.0), "nothing to check"),
        (lambda: gradcheck(np.sin, Value(1.0, requires_grad=False)), "nothing to check"),
        (lambda: gradcheck(np.sin, 1.0, order=3), "order must be"),
        (lambda: gradcheck(np.sin, 1.0, grad=np.cos, order=2), "function of values"),
        (lambda: gradcheck(np.sin, [1j]), "complex"),
        (lambda: gradcheck(lambda x: None, 1.0), "returned None"),
        (lambda: gradcheck(lambda: 1.0, wrt=np.ones(2)), "wrt takes"),
        (lambda: gradcheck(np.add, 1.0, 2.0, grad=lambda x, y: 1.0), "2 gradients"),
        (lambda: gradcheck(np.sin, 1.0, grad=lambda x: None), "returned None"),
        (lambda: gradcheck(math.exp, 1), "drop the gradient"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
