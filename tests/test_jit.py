"""A jitted function gives what the function itself gives, or raises.

Most tests are scenarios: generators that take `jit` and yield what a user could observe. Each
runs once with the real `jit` and once with one that does nothing, and the two runs must agree.
"""

import copy
import functools
import gc
import itertools
import math
import pickle
import random
import sys
import sysconfig
import weakref
from collections import ChainMap, UserDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from backends import compiled_backends

from tinygrad_bp import (
    TraceError,
    Value,
    grad,
    hessian,
    jit,
    nn,
    no_grad,
    op,
    optim,
    relu,
    sigmoid,
    value_and_grad,
)

pytestmark = compiled_backends

CALLS = 4  # two traces, then two runs of the program
X = np.array([0.5, -1.0, 2.0])


def snapshot(seen):
    if isinstance(seen, dict):
        return {key: snapshot(item) for key, item in seen.items()}
    if isinstance(seen, list | tuple):
        return list(map(snapshot, seen))
    if isinstance(seen, Value):
        return {"Value": np.array(seen.data)}
    return np.array(seen) if isinstance(seen, np.ndarray | np.generic | float) else seen


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(map(list, found.items())), list(map(list, expected.items())))
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        rtol = 1e-5 if expected.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol / 100, strict=True)
    else:
        assert found == expected


def compare(scenario, backend):
    expected = list(map(snapshot, scenario(lambda function: function)))
    assert expected
    for found, wanted in zip(scenario(partial(jit, backend=backend)), expected, strict=True):
        assert_same(snapshot(found), wanted)


def equals_eager(scenario):
    """Turn a scenario into a test. Its parameters after `jit` are the test's."""

    def test(backend, case):
        compare(scenario if case is None else lambda jit: scenario(jit, case), backend)

    return test


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def scenario(function):
    return cases({"": None})(equals_eager(function))


def repeated(function, *args, **kwargs):
    return (function(*args, **kwargs) for _ in range(CALLS))


def batches(count=CALLS, rows=4, dtype=np.float64):
    rng = np.random.default_rng(rows)
    for _ in range(count):
        yield rng.normal(size=(rows, 3)).astype(dtype), rng.random((rows, 2)).astype(dtype)


class Trainer:
    def __init__(self, make=optim.SGD, dtype=np.float64, **options):
        self.model = nn.MLP([3, 4, 2], rng=0, dtype=dtype)
        self.optimizer = make(self.model.parameters(), lr=0.1, **options)
        self.cost = nn.quadratic_cost

    def step(self, x, y):
        self.optimizer.zero_grad()
        cost = self.cost(self.model(x), y)
        cost.backward()
        self.optimizer.step()
        return cost

    def state(self):
        params = self.model.parameters()
        return params, [p.grad for p in params], self.optimizer.state, self.optimizer.lr

    def run(self, step, **options):
        for x, y in batches(**options):
            yield step(x, y), self.state()


# Arguments and results

Pair = namedtuple("Pair", "left right")
ARGUMENTS = {
    "shapes": [np.ones(3), np.ones(4), np.ones((3, 1)), np.ones(()), np.ones((0, 2))],
    "dtypes": [X.astype(dtype) for dtype in ("f8", "f4", "i8", "i1", "?", ">f8")],
    "layouts": [
        np.arange(6.0).reshape(2, 3),
        np.arange(6.0).reshape(3, 2).T,
        np.arange(12.0).reshape(2, 6)[::-1, ::2],
        np.broadcast_to(X, (2, 3)),
        np.frombuffer(b"\0" + np.arange(6.0).tobytes(), offset=1).reshape(2, 3),
    ],
    "numbers": [1, 2, True, 1.0, 2.5, 0.0, -0.0, np.float32(3), np.float64(3), np.int8(3), 2**70],
    "not finite": [X, np.array([np.nan, np.inf, -np.inf])],
    "lists": [[1.0, 2.0], [3.0, 4.0], [1, 2], [[1.0], [2.0]]],
    "values": [Value(X), Value(2 * X), Value(X, requires_grad=False), Value(1.0), Value(X) * 2],
}


@cases(ARGUMENTS)
@equals_eager
def test_any_change_of_argument_takes_effect(jit, case):
    w = Value(np.float32(1.5))
    function = jit(lambda x: (w * x, np.copysign(1, (w * x).data)))
    for argument in [*case, *case]:
        yield from repeated(function, argument)


@scenario
def test_nests_keywords_and_defaults(jit):
    @jit
    def function(nest, scale=2.0, *, mode="sum", axis=None):
        total = nest["a"] * scale - nest["b"].left + nest["b"].right[1]
        return {"result": Pair(getattr(np, mode)(total, axis), [total, None]), "mode": mode}

    one, other = {"a": X, "b": Pair(1.0, (0, X))}, {"b": Pair(X, (0, 2.0)), "a": -X}
    yield from repeated(function, one)
    yield from repeated(function, other, 3.0)
    yield from repeated(function, scale=4.0, nest=one, mode="max")
    yield from repeated(function, nest=one, scale=5.0, mode="min", axis=0)


@scenario
def test_arguments_that_were_once_equal_or_identical_stay_apart(jit):
    difference = jit(lambda a, b: a - 2 * b)
    for one, other in ((X, -X), (1.0, 3.0), (Value(X), Value(-X))):
        yield from repeated(difference, one, one)
        yield from repeated(difference, one, other)


@scenario
def test_a_value_that_is_both_an_argument_and_closed_over(jit):
    inside, outside = Value(X), Value(-X)

    @jit
    def function(v):
        v.data = v.data * 0.5
        (v * inside).sum().backward()

    for argument in (inside, outside, inside):
        for _ in repeated(function, argument):
            yield inside, outside, inside.grad, outside.grad


@scenario
def test_models_and_functions_as_arguments(jit):
    apply = jit(lambda model, squash, x: squash(model(x)))
    for seed in range(6):  # each is freed, so a later one may get its address
        model = nn.Linear(3, 2, rng=seed)
        yield from repeated(apply, model, lambda z, seed=seed: z * seed, X)


@scenario
def test_a_method_serves_each_instance(jit):
    class Scaled(nn.Module):
        def __init__(self, scale):
            self.scale, self.weight = scale, Value(X * scale)

        @jit
        def forward(self, x):
            return self.weight * x + self.scale

    for model in (Scaled(1), Scaled(2)):
        yield from repeated(model, X)


RESULTS = {
    "computed": lambda x, w: np.exp(x) * 2,
    "one array twice": lambda x, w: [x + 1, x + 1],
    "a view": lambda x, w: (x * 2)[::-1].reshape(3, 1).T,
    "a constant": lambda x, w: np.arange(3.0),
    "zeros": lambda x, w: np.zeros_like(x),
    "a copy of the argument": lambda x, w: [x.copy(), x * 1, +x, x**1],
    "a value": lambda x, w: w * x,
    "a value around the argument": lambda x, w: Value(x),
    "a parameter times one": lambda x, w: [w * 1, w.detach(), w.data * 1],
    "a gradient": lambda x, w: grad(lambda a, b: ((a + b) * x).sum(), argnums=(0, 1))(x, x),
}


@cases(RESULTS)
@equals_eager
def test_a_result_is_the_callers_own(jit, case):
    w, x, kept = Value(X), X.copy(), []
    function = jit(lambda x: case(x, w))
    for _ in range(CALLS + 1):
        result = function(x)
        kept.append(result)
        x += 1
        for part in result if isinstance(result, list | tuple) else [result]:
            (part.data if isinstance(part, Value) else part)[0] += 10
        yield kept, x, w


def test_scalars_keep_their_types(backend):
    def function(v, x):
        return v.sum().item(), x.sum(), (x > 0).any(), x.argmax(), len(x), "text"

    expected = list(map(type, function(Value(X), X)))
    for found in repeated(jit(function, backend), Value(X), X):
        assert list(map(type, found)) == expected


@scenario
def test_float32_survives_python_floats(jit):
    w = Value(X, dtype=np.float32)
    function = jit(lambda x, rate: (w * x * (1 - rate) ** 2, x * w.sum().item(), x * np.sqrt(rate)))
    for rate in (0.1, 0.2, 0.3, 0.4):
        yield function(X.astype(np.float32), rate)


ARRAY_CODE = {
    "options": lambda a, i, s: [np.max(a, initial=s), np.sum(a, where=a > 0), a.var(0, ddof=1)],
    "indexing": lambda a, i, s: [a[i], a[i, i], a[:, i], a[i[0]], a[::-1, ::-2], a[5:], a[0:0:-1]],
    "orders": lambda a, i, s: [a.flatten("F"), a.T.ravel(), a.reshape(2, 6, order="F")],
    "joins": lambda a, i, s: [np.stack(a, 1), np.hstack([a[0], s]), np.pad(a, 1, "edge")],
    "fills": lambda a, i, s: [np.full_like(a, s), np.where(a > 0, s, 0), np.linspace(0, s, 3)],
    "integers": lambda a, i, s: [i << 1, i >> 1, i // 2, i % -2, i / 2, i**2, i * s],
    "complex inside": lambda a, i, s: [np.fft.rfft(a).real, np.fft.rfft(a).imag],
    "several results": lambda a, i, s: [np.linalg.qr(a), np.modf(a), np.split(a, 2, axis=1)],
}


@cases(ARRAY_CODE)
@equals_eager
def test_code_on_plain_arrays_compiles(jit, case):
    function, rng = jit(case), np.random.default_rng(0)
    for _ in range(CALLS):
        yield function(rng.normal(size=(3, 4)), rng.integers(-3, 3, size=3), rng.normal())


@scenario
def test_indices_and_masks_are_data(jit):
    table = Value(np.arange(12.0).reshape(4, 3))

    @jit
    def function(rows, mask):
        table.grad = None
        found = np.where(mask, table[rows], 0) * table[rows, rows % 3][:, None]
        found.sum().backward()
        return found

    rng = np.random.default_rng(0)
    for _ in range(CALLS + 2):
        yield function(rng.integers(-4, 4, size=5), rng.random(3) > 0.5), table.grad


# What a function reads from outside

SCALE, TABLE = 2.0, np.ones(3)


def reads_globals(x):
    return x * SCALE + TABLE


@scenario
def test_globals_take_effect_through_other_functions(jit):
    function = jit(lambda x: reads_globals(x) + 1)
    with pytest.MonkeyPatch.context() as patch:
        for name, new in (("SCALE", 2.0), ("SCALE", 3), ("TABLE", np.zeros(3))):
            patch.setitem(globals(), name, new)
            yield from repeated(function, X)
        TABLE[1] = 7
        yield from repeated(function, X)
        patch.setitem(globals(), "reads_globals", np.sin)
        yield from repeated(function, X)


@scenario
def test_closed_over_variables_take_effect_at_once(jit):
    function = jit(lambda x: x * factor)
    for factor in (2.0, 2, X, -X, X[:, None], Value(X), Value(-X), X.astype("f4"), -0.0, 0.0):  # noqa: B007
        yield from repeated(function, X)
    for factor in range(CALLS):  # noqa: B007
        yield function(X)


@dataclass(slots=True)
class Slotted:
    scale: float = 2.0


def settings_class():
    class Settings:
        scale = 2.0

        @property
        def doubled(self):
            return 2 * self.scale

        @functools.cached_property
        def cached(self):
            return 2.0

        def get(self):
            return self.scale

        def __mul__(self, x):
            return self.scale * x

    return Settings


def module_with_scale():
    module = ModuleType("settings")
    module.scale = 2.0
    return module


def function_with_scale():
    def function(scale=2.0, *, shift=0.0):
        return scale + shift

    function.scale = 2.0
    return function


def value_with_scale():
    value = Value(1.0)
    value.scale = 2.0
    return value


def rescale(holder):
    holder.scale = 5.0


def item_becomes_5(key):
    return lambda holder: holder.__setitem__(key, 5.0)


def settings():
    return settings_class()()


namespace = partial(SimpleNamespace, scale=2.0)
# How to make a holder, read a number from it, and change that number.
HOLDERS = {
    "attribute": (namespace, lambda h: h.scale, rescale),
    "getattr": (namespace, lambda h: getattr(h, "SCALE".lower()), rescale),
    "new attribute": (SimpleNamespace, lambda h: getattr(h, "scale", 1), rescale),
    "hasattr": (SimpleNamespace, lambda h: 1 + hasattr(h, "scale"), rescale),
    "slot": (Slotted, lambda h: h.scale, rescale),
    "module": (module_with_scale, lambda h: h.scale, rescale),
    "class": (settings_class, lambda h: h.scale, rescale),
    "class of an instance": (settings, lambda h: h.scale, lambda h: rescale(type(h))),
    "hidden default": (settings, lambda h: h.scale, rescale),
    "property": (settings, lambda h: h.doubled, rescale),
    "cached property": (settings, lambda h: h.cached, lambda h: setattr(h, "cached", 5.0)),
    "method": (settings, lambda h: h.get(), rescale),
    "hidden method": (settings, lambda h: h.get(), lambda h: setattr(h, "get", lambda: 5.0)),
    "operator": (settings, lambda h: h * 1, lambda h: rescale(type(h))),
    "attribute of a function": (function_with_scale, lambda h: h.scale, rescale),
    "attribute of a value": (value_with_scale, lambda h: h.scale, rescale),
    "default": (function_with_scale, lambda h: h(), lambda h: setattr(h, "__defaults__", (5.0,))),
    "item": (lambda: {"a": 2.0}, lambda h: h["a"], item_becomes_5("a")),
    "new item": (lambda: {"b": 1}, lambda h: h.get("a", 2.0), item_becomes_5("a")),
    "first item": (dict, lambda h: h.get("a", 2.0), item_becomes_5("a")),
    "defaultdict": (partial(defaultdict, float), lambda h: h["a"], item_becomes_5("a")),
    "mapping": (partial(UserDict, a=2.0), lambda h: h["a"], item_becomes_5("a")),
    "chained mappings": (lambda: ChainMap({}, {"a": 2.0}), lambda h: h["a"], item_becomes_5("a")),
    "nest": (lambda: ([{"a": 2.0}],), lambda h: h[0][0]["a"], lambda h: h[0][0].update(a=5.0)),
    "list": (lambda: [1.0, 2.0], lambda h: h[-1], lambda h: h.append(5.0)),
    "deque": (lambda: deque([2.0], maxlen=1), lambda h: h[0], lambda h: h.append(5.0)),
    "set": (set, lambda h: 1 + ("a" in h), lambda h: h.add("a")),
    "bytearray": (lambda: bytearray(2), lambda h: h[0], lambda h: h.__setitem__(0, 5)),
    "array": (partial(np.ones, 3), lambda h: h, item_becomes_5(1)),
    "large array": (partial(np.ones, 100_000), lambda h: h.sum(), item_becomes_5(54_321)),
    "0-d array": (partial(np.ones, ()), lambda h: h, item_becomes_5(())),
    "view": (lambda: np.ones(6)[::2], lambda h: h, lambda h: h.base.fill(5)),
    "array in a partial": (
        lambda: partial(np.dot, np.ones(3)),
        lambda h: h(X),
        lambda h: h.args[0].fill(5),
    ),
    "method of an array": (lambda: np.ones(3).sum, lambda h: h(), lambda h: h.__self__.fill(5)),
    "method of a dict": (lambda: {}.get, lambda h: h("a", 2), lambda h: h.__self__.update(a=5)),
    "value": (partial(Value, X), lambda h: h, lambda h: setattr(h, "data", -X)),
    "element of a value": (partial(Value, X), lambda h: h.data, lambda h: h.data.fill(5)),
    "shape of a value": (partial(Value, X), lambda h: len(h), lambda h: setattr(h, "data", [1])),
    "gradient": (partial(Value, X), lambda h: h.grad, lambda h: h.sum().backward()),
}


@cases(HOLDERS)
@equals_eager
def test_a_change_in_something_closed_over_takes_effect(jit, case):
    make, read, change = case
    holder = make()
    function = jit(lambda x: x * read(holder))
    yield from repeated(function, X)
    before = snapshot(read(holder))
    change(holder)
    assert repr(snapshot(read(holder))) != repr(before)
    yield from repeated(function, X)


@scenario
def test_a_change_in_a_table_or_a_sparse_matrix_takes_effect(jit):
    table = pytest.importorskip("pandas").DataFrame({"a": X, "b": -X})
    matrix = pytest.importorskip("scipy.sparse").csr_array(np.eye(3))
    function = jit(lambda x: x * table["a"].to_numpy() + matrix @ X)
    yield from repeated(function, X)
    table.loc[1, "a"] = 5
    yield from repeated(function, X)
    table.columns = ["b", "a"]
    yield from repeated(function, X)
    matrix *= 5
    yield from repeated(function, X)


@scenario
def test_the_globals_of_an_installed_program_take_effect(jit):
    module = module_with_scale()
    module.__file__ = f"{sysconfig.get_path('purelib')}/settings.py"
    exec("def function(x): return x * scale", vars(module))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        function = jit(module.function)
        yield from repeated(function, X)
        rescale(module)
        yield from repeated(function, X)


@scenario
def test_a_change_in_an_argument_object_takes_effect(jit):
    holder, function = namespace(), jit(lambda x, holder: x * holder.scale)
    yield from repeated(function, X, holder)
    rescale(holder)
    yield from repeated(function, X, holder)


@scenario
def test_a_log_that_the_function_keeps_does_not_hide_other_changes(jit):
    state = {"calls": 0, "scale": 2.0}

    @jit
    def function(x):
        state["calls"] += 1
        return x * state["scale"]

    yield from repeated(function, X)
    state["scale"] = 5.0
    yield from repeated(function, X)


@scenario
def test_a_setting_that_the_function_fills_in_can_still_be_changed(jit):
    holder = SimpleNamespace(scale=None)

    @jit
    def function(x):
        if holder.scale is None:
            holder.scale = 2.0
        return x * holder.scale

    for holder.scale in (None, 3.0, None, 4.0, 5.0):  # noqa: B020
        yield from repeated(function, X)


# Training steps

OPTIMIZERS = {
    "sgd": {},
    "momentum": {"momentum": 0.9, "weight_decay": 0.01},
    "adam": {"make": optim.Adam, "weight_decay": 0.01},
    "adam in float32": {"make": optim.Adam, "dtype": np.float32},
}


@cases(OPTIMIZERS)
@equals_eager
def test_a_step_updates_weights_gradients_and_the_optimizer(jit, case):
    trainer, dtype = Trainer(**case), case.get("dtype", np.float64)
    step = jit(trainer.step)
    for function, rows in ((step, 4), (trainer.step, 4), (step, 3), (step, 4)):
        yield from trainer.run(function, rows=rows, dtype=dtype)


def first_layer(trainer):
    return trainer.model.layers[0]


def setter(owner, name, *values):
    return [lambda trainer, value=value: setattr(owner(trainer), name, value) for value in values]


CHANGES = {
    "rate": setter(lambda t: t.optimizer, "lr", 0.5, 0),
    "momentum": setter(lambda t: t.optimizer, "momentum", 0.5, 0, 0.5),
    "momentum reset": [lambda t: [setattr(t.optimizer, "momentum", m) for m in (0, 0.9)]],
    "decay": setter(lambda t: t.optimizer, "weight_decay", 0.1, 0),
    "weights": setter(lambda t: first_layer(t).weight, "data", np.ones((3, 4))),
    "one weight": [lambda t: first_layer(t).weight.data.__setitem__((0, 0), 5)],
    "frozen": setter(lambda t: first_layer(t).weight, "requires_grad", False, True),
    "bias": setter(first_layer, "bias", None),
    "activation": setter(lambda t: t.model, "activation", relu, np.tanh),
    "cost": setter(lambda t: t, "cost", nn.mse_loss, partial(nn.mse_loss, reduction="sum")),
    "layer": [lambda t: t.model.layers.insert(1, nn.Linear(4, 4, rng=1))],
    "optimizer": [lambda t: setattr(t, "optimizer", optim.Adam(t.model.parameters()))],
    "everything": [lambda t: t.__init__()],
}


@cases(CHANGES)
@equals_eager
def test_a_change_between_steps_takes_effect(jit, case):
    trainer = Trainer(momentum=0.9)
    step = jit(trainer.step)
    for change in [lambda _: None, *case]:
        change(trainer)
        yield from trainer.run(step)


def test_new_data_weights_and_rates_need_no_new_trace(backend):
    trainer, calls = Trainer(optim.Adam), []
    step = jit(lambda x, y, scale: calls.append(1) or trainer.step(x * scale, y), backend)
    for number, (x, y) in enumerate(batches(10)):
        trainer.optimizer.lr *= 0.9
        first_layer(trainer).weight.data *= 0.9
        step(x, y, number / 10)
    assert (step.traces, len(calls), step.backend) == (2, 2, backend)


def test_a_log_of_calls_causes_no_new_trace(backend):
    calls = []
    function = jit(lambda x: calls.append(1) or x * 2, backend)
    for _ in range(CALLS):
        function(X), function(X[:2])
    calls.clear()
    function(X), function(X[:2])
    assert (function.traces, calls) == (4, [])


@scenario
def test_a_step_may_change_its_own_rate_and_clip_its_gradients(jit):
    trainer = Trainer()

    @jit
    def step(x, y):
        trainer.model.zero_grad()
        nn.mse_loss(trainer.model(x), y).backward()
        params = trainer.model.parameters()
        norm = np.sqrt(sum((p.grad**2).sum() for p in params))
        for p in params:
            p.grad /= np.maximum(norm, 0.01)
            np.clip(p.grad, -0.2, 0.2, out=p.grad)
        trainer.optimizer.step()
        trainer.optimizer.lr *= 0.5

    yield from trainer.run(step, count=6)


@scenario
def test_micrograds_loop(jit):
    w, b = Value(X), Value(0.0)

    @jit
    def step(x, rate):
        cost = sum(((w * row).sum() + b).relu() ** 2 for row in x)
        for p in (w, b):
            p.grad = 0
        cost.backward()
        for p in (w, b):
            p.data -= rate * p.grad
        return cost.data

    for number, (x, _) in enumerate(batches(6)):
        yield step(x, 0.01 * number), w, b, w.grad, b.grad


@scenario
def test_gradients_accumulate_across_calls(jit):
    trainer = Trainer(momentum=0.5)
    accumulate = jit(lambda x, y: nn.mse_loss(trainer.model(x), y).backward())
    update, clear = jit(trainer.optimizer.step), jit(trainer.optimizer.zero_grad)
    for _ in range(CALLS):
        yield from trainer.run(accumulate, count=3)
        yield update(), trainer.state()
        yield clear(), update(), trainer.state()


@scenario
def test_a_step_reaches_no_earlier_graph_array_or_copy(jit):
    trainer = Trainer()
    step, weight, kept = jit(trainer.step), first_layer(trainer).weight, []
    for x, y in batches(6):
        earlier = (weight * weight).sum()
        step(x, y)
        kept += [weight.grad, weight.detach(), copy.deepcopy(weight)]
        weight.grad = None
        earlier.backward()
        yield weight.grad, kept


@scenario
def test_state_never_shares_memory_with_an_argument_or_other_state(jit):
    one, other, x = Value(X), Value(X), X.copy()

    @jit
    def store(x):
        one.data = other.data = one.grad = other.grad = x

    for _ in repeated(store, x):
        x += 1
        one.data[0], one.grad[1] = 10, 20
        yield x, one, other, one.grad, other.grad


@scenario
def test_values_can_be_swapped_and_averaged(jit):
    a, b, mean = Value(X), Value(-2 * X), Value(np.zeros(3), requires_grad=False)

    @jit
    def function():
        a.data, b.data = b.data, a.data + 1
        mean.data[1:] += 0.1 * (a.data - mean.data)[1:]

    for _ in range(6):
        yield function(), a, b, mean


@scenario
def test_a_step_may_freeze_a_parameter_for_a_while(jit):
    trainer = Trainer()

    @jit
    def step(x, y):
        first_layer(trainer).weight.requires_grad = False
        trainer.step(x, y)
        first_layer(trainer).weight.requires_grad = True

    yield from trainer.run(step)
    first_layer(trainer).weight.requires_grad = False
    yield from trainer.run(step)
    yield first_layer(trainer).weight.requires_grad


@scenario
def test_backward_reaches_through_a_graph_made_outside(jit):
    w = Value(X)
    inner = w * w
    closed, passed = jit(lambda x: (inner * x).sum().backward()), jit(lambda v: v.sum().backward())
    for _ in range(CALLS):
        yield closed(X), passed(w * 3), w.grad
        w.data += 1


def test_a_call_that_fails_changes_nothing(backend):
    trainer = Trainer(optim.Adam)
    trainer.model.output, trainer.cost = None, nn.softmax_cross_entropy
    step, x = jit(trainer.step, backend), np.ones((2, 3))
    for _ in range(CALLS):
        before = snapshot(trainer.state())
        with pytest.raises(ValueError, match="labels must be whole numbers from 0 to 1"):
            step(x, np.array([0, 2]))
        assert_same(snapshot(trainer.state()), before)
        step(x, np.array([0, 1]))


def test_an_index_out_of_bounds_raises_in_every_call(backend):
    table = Value(X)
    lookup = jit(lambda rows: table[rows], backend)
    for _ in repeated(lookup, np.array([0, -3])):
        for bad in (3, -4):
            with pytest.raises(IndexError):
                lookup(np.array([0, bad]))


# Ops and transforms


def ops_of_users():
    limit = SimpleNamespace(at=1.0)

    @op(lambda g, out, x: g * (np.abs(x) < limit.at))
    def in_numpy(x):
        return np.clip(x, -limit.at, limit.at)

    @op(lambda g, out, x: g if x.sum() > limit.at else -g)
    def branching(x):
        return x if x.sum() > limit.at else -x

    @op(lambda g, out, x: g * np.exp(-x * x) * 2 / math.sqrt(math.pi) * limit.at)
    def foreign(x):
        return np.array([math.erf(item) * limit.at for item in x])

    @op(lambda g, out, x: g * (x > 0))
    def in_place(x):
        y = x.copy()
        y[y < 0] = 0
        return y

    @op(lambda g, out, x: g * (x > 0))
    def selecting(x):
        return x[x > 0].sum()

    @op(lambda g, out, x: g * 2)
    def guarded(x):
        try:
            return np.asarray(x) * 2
        except Exception:
            return x * 0

    return limit, [in_numpy, branching, foreign, in_place, selecting, guarded]


@cases({one.name: at for at, one in enumerate(ops_of_users()[1])})
@equals_eager
def test_a_users_op_compiles_whatever_it_does_inside(jit, case):
    limit, ops = ops_of_users()
    function = jit(value_and_grad(lambda x: np.sin(ops[case](x * 2)).sum()))
    for limit.at in (1.0, 0.25):  # noqa: B020
        for x in (X, X + 1, -X, X / 9, -abs(X)):
            yield function(x)


@scenario
def test_an_op_whose_result_goes_unused_leaves_its_input_alone(jit):
    x, foreign = X.copy(), ops_of_users()[1][2]
    for slope in repeated(jit(grad(lambda x: foreign(x).sum())), x):
        yield slope, x


@scenario
def test_what_where_leaves_out_stays_out_when_it_first_turns_nan(jit):
    slope = jit(grad(lambda x: np.where(x > 0, np.sqrt(x), 1 / (1 + np.exp(-x))).sum()))
    with np.errstate(all="ignore"):
        for x in [abs(X)] * CALLS + [np.array([0, -1, -800.0]), abs(X)]:
            yield slope(x)


@scenario
def test_jit_nests_with_itself_and_with_transforms(jit):
    scale = 1.0
    inner = jit(lambda x: (np.sin(x * scale) ** 2).sum())
    outer = jit(lambda x: (inner(x), grad(inner)(x), hessian(inner)(x)))
    for scale in (1.0, 2.0):  # noqa: B007
        for shift in range(CALLS):
            yield inner(X + shift), grad(inner)(X + shift), outer(X + shift)


def test_backward_through_a_result_raises_rather_than_drops_the_gradient(backend):
    w = Value(X)
    for result in repeated(jit(lambda x: (w * x).sum(), backend), X):
        for cost in (result, result + w.sum()):
            with pytest.raises(RuntimeError, match="jit"):
                cost.backward()
    assert not w.grad.any()


def test_no_grad_holds_inside_and_around_a_call(backend):
    w = Value(X)
    function = jit(lambda x: w * x, backend)
    for _ in range(CALLS):
        with no_grad():
            assert not function(X).requires_grad
        assert function(X).requires_grad


# What cannot be compiled

UNTRACEABLE = {
    "if": (lambda x, v: x if x[0] > 0 else -x, "np.where"),
    "if on a value": (lambda x, v: x if v.sum() > 0 else -x, "np.where"),
    "if on .data": (lambda x, v: x if v.data[0] > 0 else -x, "np.where"),
    "if on .item()": (lambda x, v: x if v[0].item() > 0 else -x, "np.where"),
    "if on .tolist()": (lambda x, v: x if v.tolist()[0] > 0 else -x, "np.where"),
    "if on .grad": (lambda x, v: x if v.grad.any() else -x, "np.where"),
    "max": (lambda x, v: max(x[0], x[1]), "np.maximum"),
    "allclose": (lambda x, v: x if np.allclose(x, 0) else -x, "np.where"),
    "mask": (lambda x, v: x[x > 0].sum(), "np.where"),
    "mask on a value": (lambda x, v: v[v > 0].mean(), "np.where"),
    "nonzero": (lambda x, v: len(np.nonzero(x)[0]), "np.where"),
    "unique": (lambda x, v: np.unique(x), "shape"),
    "math": (lambda x, v: math.exp(x[0]), "NumPy's functions"),
    "size": (lambda x, v: np.ones(x.argmax()), "size"),
    "changed argument": (lambda x, v: x.__iadd__(1), "in place"),
}


@cases(UNTRACEABLE)
def test_what_cannot_be_traced_raises_with_the_way_out_and_changes_nothing(backend, case):
    body, way_out = case
    v, x = Value(X), X.copy()

    def function(x):
        v.data = v.data + 1
        (v * v).sum().backward()
        return body(x, v)

    with pytest.raises(TraceError, match=way_out):
        jit(function, backend)(x)
    assert v.tolist() == x.tolist() == X.tolist()
    assert not v.grad.any()


def rarely(generator):
    return lambda: generator.random() < 1e-12


IMPURE = {
    "generator": lambda: np.random.default_rng(0).random,
    "legacy generator": lambda: np.random.RandomState(0).rand,
    "global generator": lambda: np.random.rand,  # noqa: NPY002
    "random": lambda: random.random,
    "rare draw": lambda: rarely(np.random.default_rng(0)),
    "rare legacy draw": lambda: rarely(np.random.RandomState(0)),
    "rare global draw": lambda: rarely(np.random),
    "rare draw from random": lambda: rarely(random),
    "counter": lambda: itertools.count().__next__,
    "alternation": lambda: itertools.cycle([1, 2]).__next__,
}


@cases(IMPURE)
def test_an_impure_function_raises_at_its_second_call_and_changes_nothing(backend, case):
    w, draw = Value(X), case()

    def step():
        w.data = w.data * 2 + draw()

    function = jit(step, backend)
    function()
    after_one = w.tolist()
    with pytest.raises(TraceError, match="argument"):
        function()
    assert w.tolist() == after_one


def test_a_python_counter_raises_however_it_is_kept(backend):
    count, counts = 0, np.zeros(1)

    def in_a_variable(x):
        nonlocal count
        count += 1
        return x * count

    def in_an_array(x):
        counts[0] += 1
        return x * counts

    for function in (in_a_variable, in_an_array):
        with pytest.raises(TraceError):
            list(repeated(jit(function, backend), X))


def write_through(alias):
    def function(x):
        y = x * 2
        alias(y)[0] = 7
        return y

    return function


def caught(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


# Each may be refused, but must not be compiled into something else.
DOUBTFUL = {
    "write through a slice": write_through(lambda y: y[1:]),
    "write through ravel": write_through(np.ravel),
    "write through flip": write_through(np.flip),
    "write through split": write_through(lambda y: np.split(y, 3)[1]),
    "write through atleast_1d": write_through(np.atleast_1d),
    "write through astype": write_through(lambda y: y.astype(float, copy=False)),
    "write through real": write_through(np.real),
    "write into a copy": write_through(lambda y: y[[0, 1]]),
    "write into a plain array": lambda x: np.add(x, 1, out=np.zeros(3)),
    "order in memory": lambda x: np.outer(x, X + 1).T.copy().ravel("K"),
    "sort in place": lambda x: (y := -x, y.sort())[0],
    "nan_to_num in place": lambda x: (y := x * np.inf, np.nan_to_num(y, copy=False))[0],
    "caught error": caught,
    "callbacks": lambda x: [np.apply_along_axis(lambda r, k=k: r * k, 0, x) for k in (1, 2)],
    "shape from an op": lambda x: len(op(None)(lambda x: x[x > 0])(x)),
    "dict key": lambda x: {0.5: 1}.get(x[0], 2) * x,
    "in": lambda x: x * (0.5 in x),
    "repeat": lambda x: np.repeat(x, (x > 0).astype(int)).mean(),
    "length of repeat": lambda x: len(np.repeat(x, (x > 0).astype(int))),
    "bincount": lambda x: np.bincount((x * x).astype(int)).size,
    "delete": lambda x: np.delete(x, x > 0).size,
    "unique_values": lambda x: np.unique_values(x > 0).size,
    "slice": lambda x: x[: x.argmax()].size,
    "mask in a list": lambda x: x[list(x > 0)].size,
    "take with a mask": lambda x: Value(x).take(x > 0),
    "sorted": lambda x: sorted(x),
    "round": lambda x: round(x[0]) * x,
    "histogram": lambda x: np.histogram(x, 2),
    "array of elements": lambda x: np.array([x[0], x[1]]),
    "plain table": lambda x: np.arange(3.0)[x.argmax()],
    "negative base": lambda x: np.isnan(x**0.5),
    "integer overflow": lambda x: (x * 20).astype(np.int8) * 9,
    "floor division": lambda x: (x // 0.3, x % -0.7, x.astype(int) // 2, x.astype(int) % 3),
    "booleans": lambda x: ((x > 0) + (x > 1), (x > 0).sum(), (x > 0) @ (x > 1), (x > 0).mean()),
    "python booleans": lambda x: (x[0].item() > 0) + (x[2].item() > 0),
    "accuracy": lambda x: nn.accuracy(x[None], [2]),
    "one_hot": lambda x: nn.one_hot((x > 0).astype(int)),
}


@cases(DOUBTFUL)
def test_a_doubtful_function_is_right_or_refused(backend, case):
    function = jit(case, backend)
    for x in (X, X, X, -X - 2, 3 * X[::-1], abs(X) + 1):
        with np.errstate(all="ignore"):
            try:
                found = function(x)
            except (TraceError, TypeError, ValueError):
                continue
            assert_same(snapshot(found), snapshot(case(x)))


def test_what_a_trace_leaves_behind_cannot_pass_for_numbers(backend):
    w, log = Value(X), []
    function = jit(lambda x: log.append((w * x).sum().item()), backend)
    list(repeated(function, X))
    for use in (float, np.asarray, lambda x: x + 1):
        with pytest.raises(TraceError, match="return it"):
            use(log[0])


def test_an_object_that_could_hide_results_is_refused(backend):
    with pytest.raises(TypeError, match="not a SimpleNamespace"):
        jit(lambda x: SimpleNamespace(doubled=x * 2), backend)(X)


# The jitted function as an object


def test_source_runs_by_itself_with_repeated_and_dead_work_removed(backend):
    def function(x):
        np.tan(x)
        return np.exp(x) * np.exp(x) + sigmoid(x)

    compiled = jit(function, backend)
    with pytest.raises(RuntimeError, match="call"):
        _ = compiled.source
    compiled(X)
    assert "tan" not in compiled.source
    assert compiled.source.count("np.exp(x)") == 1
    scope = {"np": np}
    exec(compiled.source, scope)
    np.testing.assert_allclose(np.ravel(scope["function"](-X)), function(-X), rtol=1e-14)


@pytest.mark.parametrize("name", ["x", "np", "lambda", "a b", "1", "'\nraise SystemExit #", "权重"])
def test_any_name_of_a_value_is_only_a_name(backend, name):
    one, other = Value(X, name=name), Value(-2 * X, name=name)
    function = jit(lambda x: np.exp(one) * x - other, backend)
    for found in repeated(function, X + 1):
        np.testing.assert_allclose(found.data, np.exp(X) * (X + 1) + 2 * X, rtol=1e-14)
    scope = {"np": np}
    exec(function.source, scope)
    assert callable(scope["program"])


def test_a_jitted_function_keeps_its_name_and_can_be_pickled(backend):
    function = jit(backend=backend)(reads_globals)
    list(repeated(function, X))
    assert function.__name__ == "reads_globals"
    assert_same(pickle.loads(pickle.dumps(function))(X), reads_globals(X))


def test_bad_uses_of_jit_are_refused(backend):
    with pytest.raises(ValueError, match=backend):
        jit(np.exp, backend="gpu")
    with pytest.raises(TypeError, match="function"):
        jit(backend)


def test_tracing_leaves_no_arrays_for_the_garbage_collector(backend):
    trainer = Trainer()
    weight = weakref.ref(first_layer(trainer).weight)
    gc.disable()
    try:
        list(trainer.run(jit(trainer.step, backend)))
        del trainer
        assert weight() is None
    finally:
        gc.enable()


def test_threads_can_share_a_jitted_function(backend):
    model = nn.MLP([40, 64, 40], rng=0)
    predict, inputs = jit(model, backend), np.random.default_rng(0).random((60, 50, 40))
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(inputs, pool.map(predict, inputs), strict=True):
            assert_same(found.data, model(x).data)
