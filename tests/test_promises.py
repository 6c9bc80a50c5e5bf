"""The ways in which an autograd library can be silently wrong, and this one must not be."""

import asyncio
import gc
import itertools
import math
import sys
import threading
import weakref

import numpy as np
import pytest

from tinygrad_bp import Value, grad, no_grad, op, relu, sigmoid, softmax, vjp

# Backward uses the values that forward saw


def rebind(v):
    v.data = np.array([7.0, 8.0])


def subtract(v):
    v.data -= 5


def assign(v):
    v.data[0] = 9


def through_a_view(v):
    v.data[::-1].reshape(2, 1)[...] = 9


def through_out(v):
    np.multiply(v.data, 3, out=v.data)


each_change = pytest.mark.parametrize(
    "change", [rebind, subtract, assign, through_a_view, through_out]
)


@each_change
def test_changing_a_leaf_after_forward(change):
    x = Value([2.0, 3.0])
    y = (x * x).sum() + (x[::-1] ** 3).sum() + x[[0]].sum() ** 2
    change(x)
    y.backward()
    assert x.grad.tolist() == [4 + 12 + 4, 6 + 27]
    assert (x * 1).tolist() == x.data.tolist() != [2, 3]


@each_change
def test_changing_an_intermediate_after_forward(change):
    x = Value([0.0, 0.0])
    h = np.exp(x)
    y = (h * h).sum()
    change(h)
    y.backward()
    assert x.grad.tolist() == [2, 2]


@each_change
def test_changing_a_view_leaves_its_source_alone(change):
    x = Value([2.0, 3.0])
    for view in (x[:], x.T, x.reshape(2), x.detach(), +x):
        change(view)
    assert x.tolist() == [2, 3]


@each_change
def test_changing_a_leaf_before_a_second_derivative(change):
    x = Value([2.0, 3.0])
    _, pullback = vjp(lambda y: (x * x * y).sum(), np.ones(2))
    change(x)
    (squares,) = pullback(1.0)
    squares.sum().backward()
    assert (squares.tolist(), x.grad.tolist()) == ([4, 9], [4, 6])


def test_data_that_was_taken_before_forward_stays_live_but_spares_the_graph():
    x = Value([2.0, 3.0])
    data = x.data
    first = (x * x).sum() + x[0] * x[1] + (x[:1] ** 2).sum()
    data[:] = 10
    first.backward()
    assert x.grad.tolist() == [4 + 3 + 4, 6 + 2]
    assert (x.sum().item(), x[0].item()) == (20, 10)


def test_changing_the_array_that_a_value_was_made_from():
    array = np.array([2.0, 3.0])
    x, y = Value(array), Value(0.0 * array)
    y.data = array
    array[:] = 0
    assert x.tolist() == y.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("f", "given"),
    [
        (lambda x, c: x * c, [2.0, 3.0]),
        (lambda x, c: c @ x, [2.0, 3.0]),
        (lambda x, c: x * np.broadcast_to(c, (3, 2)), [2.0, 3.0]),
        (lambda x, c: x ** c, [2, 3]),
        (lambda x, c: np.einsum("i,i", x, c), [2.0, 3.0]),
        (lambda x, c: x[c], [1, 1]),
        (lambda x, c: x[c], [False, True]),
        (lambda x, c: x[..., c], [1, 1]),
        (lambda x, c: np.take(x, c), [1, 1]),
        (lambda x, c: np.repeat(x, c), [1, 3]),
        (lambda x, c: np.roll(x, c) * [1, 2], [1]),
        (lambda x, c: np.where(c, x, 0), [False, True]),
        (lambda x, c: np.clip(x, c, 9), [0.0, 5.0]),
        (lambda x, c: op(lambda g, out, x, by: g * by)(lambda x, by: x * by)(x, by=c), [2.0, 3.0]),
    ],
)  # fmt: skip
@pytest.mark.parametrize("kind", [np.array, list])
def test_changing_a_constant_or_an_index_after_forward(f, given, kind):
    constant, x = kind(given), Value([1.0, 2.0])
    y = f(x, constant).sum()
    constant[:] = [type(given[0])(0)] * len(given)
    y.backward()
    assert x.grad.tolist() == grad(lambda x: f(x, kind(given)).sum())([1.0, 2.0]).tolist()


@pytest.mark.parametrize("size", [2, 10_000])
@pytest.mark.parametrize(
    "read", [lambda x: x, lambda x: x[:2], lambda x: x[[0, 1]], lambda x: x[np.array(0)]]
)
def test_changing_the_argument_of_a_transform(size, read):
    array = np.full((size, 1), 3.0)

    def f(x):
        y = (read(x) ** 2).sum()
        array[:] = 0
        return y

    assert grad(f)(array)[0] == 6


def test_a_transform_never_writes_to_its_argument():
    array = np.ones(10_000)

    def f(x):
        x.data[0] = 5
        return (x * x).sum()

    assert (grad(f)(array)[0], array[0], array.flags.writeable) == (10, 1, True)


def test_changing_the_seed_after_backward():
    x, seed = Value([1.0, 2.0]), np.ones(2)
    (x + 1).backward(seed)
    seed[:] = 0
    assert x.grad.tolist() == [1, 1]


def test_a_leaf_that_changed_shape_is_refused():
    x = Value([1.0, 2.0])
    y = x.sum()
    x.data = np.ones(3)
    with pytest.raises(RuntimeError, match="changed shape"):
        y.backward()


# A gradient is never dropped quietly


@pytest.mark.parametrize(
    "leave", [float, int, complex, math.exp, np.asarray, np.float32, Value, np.median]
)
def test_a_tracked_value_does_not_leave_the_graph(leave):
    with pytest.raises(TypeError, match=r"v\.data|v\.item"):
        leave(Value(2.0) * 1)
    assert leave(Value(2.0).detach()) == leave(2.0)


def test_printing_and_format_specs():
    x = Value(2 / 3, name="x")
    assert f"{x:.2f} {x * 3:>5.1f} {Value([1, 2]):.1f}" == "0.67   2.0 [1.0, 2.0]"
    assert (str(x), repr(x * 3)) == ("Value(0.6667, name='x')", "Value(2., op=multiply)")
    assert len(repr(Value(np.zeros((1000, 1000))))) < 300


def test_a_masked_array_is_refused_on_either_side():
    masked, x = np.ma.array([1.0, 2.0], mask=[True, False]), Value([1.0, 2.0])
    for product in (lambda: masked * x, lambda: x * masked):
        with pytest.raises(TypeError, match="mask"):
            product()


def test_backward_without_a_graph_says_why():
    with no_grad():
        y = Value(1.0) * 2
    with pytest.raises(RuntimeError, match="no_grad"):
        y.backward()


def test_an_update_that_would_be_lost_is_refused():
    p = Value([1.0, 2.0])
    (p * p).sum().backward()
    with no_grad(), pytest.raises(RuntimeError, match=r"p\.data -="):
        p -= 0.1 * p.grad


# Leaves accumulate; nothing else does


@pytest.mark.parametrize("data", [0.3, [0.3, -1.7]])
def test_a_second_backward_doubles_leaves_alone(data):
    x = Value(data)
    h = np.tanh(x * 3)
    y = (h * h + x).sum()
    y.backward()
    once, at_h = x.grad.copy(), h.grad.copy()
    y.backward()
    assert np.array_equal(x.grad, 2 * once) and np.array_equal(h.grad, at_h) and y.grad == 1
    (5 * h).sum().backward()
    assert np.all(h.grad == 5)


def test_no_two_values_share_a_gradient():
    a, b = Value([1.0, 2.0]), Value([3.0, 4.0])
    c = a + b
    d = c.reshape(2)[:]
    d.backward(np.ones(2))
    values = [a, b, c, d]
    assert not any(np.shares_memory(x.grad, y.grad) for x, y in itertools.combinations(values, 2))
    a.grad *= 5
    c.grad[0] = 7
    b.grad = a.grad
    b.grad[1] = 0
    assert [x.grad.tolist() for x in values] == [[5, 5], [5, 0], [7, 1], [1, 1]]


def test_a_gradient_that_was_kept_is_not_overwritten():
    x = Value([1.0, 2.0])
    x[0].backward()
    kept = x.grad
    x[1].backward()
    assert (kept.tolist(), x.grad.tolist()) == ([1, 0], [1, 1])


def test_zeroing_a_gradient_in_place():
    x = Value([1.0, 2.0])
    for _ in range(2):
        x.grad[...] = 0
        x.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_a_frozen_leaf_gets_no_gradient():
    x, w = Value(2.0), Value(3.0)
    w.requires_grad = False
    (x * w).backward()
    assert (x.grad, w.grad) == (3, None)


# Shapes are checked


def test_backward_checks_its_gradient():
    y = Value([1.0, 2.0]) * 2
    with pytest.raises(ValueError, match=r"\.sum\(\)"):
        y.backward()
    with pytest.raises(ValueError, match=r"\(2, 1\)"):
        y.backward(np.ones((2, 1)))


@pytest.mark.parametrize("broadcasts", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        lambda g: g.T,
        lambda g: g.sum(),
        lambda g: g[0],
        lambda g: np.stack([g, g]),
        lambda g: g[:, :1],
    ],
)
def test_a_rule_of_the_wrong_shape_names_its_op(rule, broadcasts):
    slip = op(lambda g, out, x: rule(g), broadcasts=broadcasts, name="slip")(lambda x: x * 1)
    with pytest.raises(ValueError, match=r"'slip'.*shape"):
        slip(Value(np.ones((2, 3)))).sum().backward()


def test_only_a_declared_op_is_summed_back():
    def add(**options):
        return op(lambda g, *_: g, lambda g, *_: g, **options)(lambda x, y: x + y)

    assert grad(lambda x: add(broadcasts=True)(x, np.ones((3, 2))).sum())([1, 1]).tolist() == [3, 3]
    with pytest.raises(ValueError, match="broadcasts=True"):
        grad(lambda x: add()(x, np.ones((3, 2))).sum())([1, 1])


# No recursion and no reference cycles


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_chain_of_a_million_ops_runs_backward_and_is_freed(no_collector):
    x = Value(1.0)
    y = first = x + 1.0
    for _ in range(999_999):
        y = y + 1.0
    y.backward()
    assert (y.item(), x.grad) == (1_000_001, 1)
    watched = weakref.ref(first)
    del y, first
    assert watched() is None


def test_a_deep_chain_has_a_second_derivative():
    depth = 3 * sys.getrecursionlimit()

    def f(x):
        y = x
        for _ in range(depth):
            y = np.stack([y])[0] + x * x
        return y

    assert grad(grad(f))(1.0) == 2 * depth


def test_nothing_is_left_for_the_collector(no_collector):
    def f(x):
        return np.where(x > 0, softmax(np.sqrt(x * x) @ np.eye(2)), x[::-1]).prod()

    x = Value([1.0, -2.0])
    f(x).backward()
    grad(lambda x: grad(f)(x)[0])(x).sum().backward()
    assert gc.collect() == 0


# Dtypes follow NumPy


@pytest.mark.parametrize("data", [2, [2, 3]])
def test_float32_stays_float32(data):
    x = Value(data, dtype=np.float32)
    y = (relu(sigmoid(0.5 * x**2 - 1) / 3) + 2**x).mean() + np.var(x, ddof=np.int64(0))
    y.backward()
    x.data -= 0.1 * x.grad
    x.data = x.data.astype(np.float64)
    assert y.dtype == x.grad.dtype == x.dtype == np.float32


def test_each_gradient_has_the_dtype_of_its_value():
    x, y = Value(2, dtype=np.float32), Value(3.0)
    (x * y).backward()
    assert ((x * y).dtype, x.grad.dtype, y.grad.dtype) == (np.float64, np.float32, np.float64)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Value(1j),
        lambda: Value([1j], dtype=float),
        lambda: Value(1.0, dtype=complex),
        lambda: Value(1.0) + np.array([1j]),
        lambda: Value(1.0).astype(complex),
        lambda: Value(1.0).backward(1j),
        lambda: grad(np.abs)(1j),
        lambda: grad(op(lambda g, out, x: g * 1j)(lambda x: x))(1.0),
    ],
)
def test_complex_numbers_are_refused(call):
    with pytest.raises((TypeError, ValueError), match="complex"):
        call()


def test_integers_become_float64_only_where_they_are_differentiated():
    labels = Value([1, 0], requires_grad=False)
    x = Value([3, 4])
    assert (x.dtype, Value(True).dtype, labels.dtype.kind) == (np.float64, np.float64, "i")
    (x[labels] * labels).sum().backward()
    assert (x.grad.tolist(), labels.grad, (x > 3).dtype) == ([0, 1], None, bool)
    assert not x.astype(int).requires_grad


def test_a_table_of_mixed_columns_converts_but_other_objects_do_not():
    assert Value(np.array([1.5, True, 2], object)).tolist() == [1.5, 1, 2]
    for stranger in ("1.5", None, 1j):
        with pytest.raises(TypeError, match=f"got {stranger!r}"):
            Value(np.array([1.0, stranger], object))


# No shared hidden state


def records():
    return (Value(1.0) * 2).requires_grad


def test_no_grad_stays_in_its_thread():
    found = []
    with no_grad():
        thread = threading.Thread(target=lambda: found.append(records()))
        thread.start()
        thread.join()
        found.append(records())
    assert found == [True, False]


def test_no_grad_stays_in_its_task():
    async def quiet():
        with no_grad():
            await asyncio.sleep(0)
            return records()

    async def ordinary():
        return records()

    async def both():
        return await asyncio.gather(quiet(), ordinary())

    assert asyncio.run(both()) == [False, True]


def test_no_grad_nests_decorates_and_ends_on_an_error():
    with pytest.raises(KeyError), no_grad():
        with no_grad():
            pass
        assert not records()
        raise KeyError
    quiet = no_grad()(records)
    assert (quiet(), quiet(), records()) == (False, False, True)
