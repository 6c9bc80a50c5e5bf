"""detect_anomaly names the op that made a NaN or an infinity, and only when it matters."""

import gc
import inspect
import threading
import weakref

import numpy as np
import pytest

from tinygrad_bp import AnomalyError, Value, detect_anomaly, grad, jit, nn, no_grad, op, softmax

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@pytest.mark.parametrize(
    "use", [Value.backward, Value.item, Value.tolist, lambda y: y.data, lambda y: None]
)
def test_a_nan_in_a_result(use):
    x = Value([1.0, -2.0])
    with pytest.raises(AnomalyError, match="'log' made a NaN from -2") as caught, detect_anomaly():
        place, y = here(), np.log(x)
        use(np.tanh(y * 2).sum())
    assert (caught.value.op, caught.value.place) == ("log", place) and place in str(caught.value)
    assert not x.grad.any()


def test_an_infinity_in_a_gradient_names_the_line_of_the_forward_call():
    x = Value([0.0, 4.0], name="x")
    with detect_anomaly():
        place, y = here(), np.sqrt(x * 2)
        with pytest.raises(AnomalyError, match="'sqrt' made an infinity.*gradient of x") as caught:
            (y + 1).sum().backward()
    assert caught.value.place == place and not x.grad.any()


def test_the_line_is_the_users_when_the_library_calls_the_op():
    net = nn.MLP([2, 3, 1], activation=np.log, rng=0)
    with pytest.raises(AnomalyError) as caught, detect_anomaly():
        place, _ = here(), net(np.array([[1.0, 2.0], [-1.0, -2.0]]))
    assert (caught.value.op, caught.value.place) == ("log", place)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, np.log(x) * np.sqrt(x), 0),
        lambda x: 1 / (1 + np.exp(-800 * x)),
        lambda x: softmax(np.where(x > 0, x, -np.inf)),
        lambda x: softmax(x + np.array([-np.inf, 0, 0])),
    ],
)
def test_what_is_left_behind_is_no_anomaly(f):
    x, same = Value([-1.0, 0.0, 2.0]), Value([-1.0, 0.0, 2.0])
    f(same).sum().backward()
    with detect_anomaly():
        f(x).sum().backward()
    np.testing.assert_array_equal(x.grad, same.grad)


def test_the_op_named_is_the_one_whose_number_arrived():
    x = Value([-1.0, 3.0])
    with pytest.raises(AnomalyError, match="'divide'"), detect_anomaly():
        np.where(x > 0, np.log(x) / (x - 3), 0).sum().item()


def test_the_first_of_several_is_named():
    x = Value([800.0])
    with pytest.raises(AnomalyError, match="'exp' made an infinity from 800"), detect_anomaly():
        (np.exp(x) / np.cosh(x)).sum().backward()


def test_a_nan_in_the_data():
    w = Value([1.0, 2.0])
    with pytest.raises(AnomalyError, match="'matmul' was given a NaN as input 0"), detect_anomaly():
        (np.array([np.nan, 1.0]) @ w).backward()


def test_a_gradient_spoiled_by_an_unselected_result_names_both_ops():
    x = Value([-1.0, 2.0])
    with pytest.raises(AnomalyError, match="of op 'sqrt' made a NaN .after"), detect_anomaly():
        np.fmax(np.sqrt(x), 0).sum().backward()


def test_users_ops_transforms_and_compiled_functions():
    leaky = op(lambda g, out, x: g * np.nan, name="leaky")(np.sin)
    compiled = jit(lambda x: np.log(x).sum())
    for _ in range(3):
        compiled(Value([1.0]))
    for call, name in [
        (lambda: grad(lambda x: leaky(x) * 2)(1.0), "leaky"),
        (lambda: grad(grad(lambda x: x**1.5))(0.0), "power"),
        (lambda: compiled(Value([-1.0])), "log"),
    ]:
        with pytest.raises(AnomalyError, match=f"'{name}'"), detect_anomaly():
            call()
    with pytest.raises(AnomalyError, match="'log'"), no_grad(), detect_anomaly():
        np.log(Value(0.0))


def test_it_is_off_outside_the_block_and_in_other_threads():
    found = []
    with detect_anomaly():
        thread = threading.Thread(target=lambda: found.append(np.log(Value(-1.0)).item()))
        thread.start()
        thread.join()
    with pytest.raises(KeyError), detect_anomaly():
        np.log(Value(-1.0))
        raise KeyError("not hidden")
    assert np.isnan([*found, np.log(Value(-1.0)).item()]).all() and found


def test_graphs_are_freed_inside_the_block():
    gc.disable()
    try:
        with detect_anomaly():
            y = np.exp(Value(1.0))
            freed = weakref.ref(y)
            del y
            assert freed() is None
    finally:
        gc.enable()
