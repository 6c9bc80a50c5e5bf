"""`fit` does what a plain loop of eager steps does, on every back end."""

import io
import signal
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from backends import all_backends, compiled_backends

from tinygrad_bp import TraceError, Value, nn, op, optim, relu, sigmoid, softmax

pytestmark = pytest.mark.filterwarnings("error")
assert_close = partial(np.testing.assert_allclose, rtol=1e-10, atol=1e-12)

_rng = np.random.default_rng(0)
X, LABELS = _rng.normal(size=(11, 3)), _rng.integers(2, size=11)
Y = np.eye(2)[LABELS]
for _array in (X, LABELS, Y):
    _array.flags.writeable = False


def plain_loop(model, x, y, *, optimizer, epochs, loss, batch_size, rng, on_epoch=None):
    rng, history = np.random.default_rng(rng), nn.History()
    for epoch in range(epochs):
        order = np.arange(len(x)) if batch_size is None else rng.permutation(len(x))
        size, total = batch_size or len(x), 0
        for start in range(0, len(x), size):
            rows = order[start : start + size]
            optimizer.zero_grad()
            cost = loss(model(x[rows]), y[rows])
            cost.backward()
            optimizer.step()
            total += cost.item() * len(rows)
        history.loss.append(total / len(x))
        if on_epoch is not None:
            on_epoch(epoch, history)
    return history


class Job:
    """A model, its optimizer and the arguments with which to train it."""

    def __init__(self, model=None, make=optim.SGD, **options):
        self.model = nn.MLP([3, 4, 2], rng=0) if model is None else model
        self.optimizer = make(self.model.parameters(), lr=0.1)
        defaults = {"x": X.copy(), "y": Y.copy(), "epochs": 4, "batch_size": 4, "rng": 1}
        self.options = defaults | {"loss": nn.quadratic_cost} | options

    def run(self, train=nn.fit, **options):
        options = self.options | {"optimizer": self.optimizer} | options
        return train(self.model, options.pop("x"), options.pop("y"), **options)

    def state(self):
        kept = [value for state in self.optimizer.state for value in state.values()]
        return np.concatenate([np.ravel(v.data) for v in self.model.parameters() + kept])


def compare(make_job, backend, ran=None):
    job, reference = make_job(), make_job()
    history, expected = job.run(backend=backend), reference.run(plain_loop)
    assert history.backend in (ran or [backend])
    assert_close(history.loss, expected.loss)
    assert_close(job.state(), reference.state())


@op(lambda g, out, x: g * (1 - np.abs(out)) ** 2)
def softsign(x):
    return x / (1 + np.abs(x))


@op(lambda g, out, x: g * (1 if x.sum() > 0 else 0.5))
def branching(x):
    return x if x.sum() > 0 else x / 2


def mlp(**options):
    return nn.MLP([3, 4, 2], rng=0, **options)


def tied():
    shared = nn.Linear(3, 3, rng=0)
    return nn.Sequential(shared, np.tanh, shared, relu, nn.Linear(3, 2, rng=1))


def partly_frozen():
    model = mlp()
    model.layers[0].weight.requires_grad = False
    return model


momentum = partial(optim.SGD, momentum=0.9, weight_decay=0.01)
PURE = {
    "a short last batch": Job,
    "even batches": lambda: Job(x=X[:8], y=Y[:8]),
    "single rows": lambda: Job(batch_size=1),
    "one row": lambda: Job(x=X[:1], y=Y[:1]),
    "full batch": lambda: Job(batch_size=None, epochs=9),
    "one step": lambda: Job(batch_size=None, epochs=1),
    "momentum": lambda: Job(make=momentum),
    "adam": lambda: Job(make=partial(optim.Adam, weight_decay=0.01)),
    "half the parameters": lambda: Job(make=lambda params, lr: momentum(params[2:], lr)),
    "frozen": lambda: Job(partly_frozen(), momentum),
    "tied": lambda: Job(tied(), loss=partial(nn.mse_loss, reduction="sum")),
    "labels": lambda: Job(mlp(output=None), y=LABELS, loss=nn.softmax_cross_entropy),
    "logits": lambda: Job(mlp(output=None), loss=nn.sigmoid_cross_entropy),
    "probabilities": lambda: Job(mlp(output=softmax), loss=nn.binary_cross_entropy),
    "a user's op": lambda: Job(mlp(activation=softsign)),
    "an op that branches": lambda: Job(mlp(activation=branching)),
    "sequences": lambda: Job(x=np.stack([X, -X], 1), y=np.stack([Y, Y], 1)),
    "strided data": lambda: Job(x=np.asfortranarray(X), y=np.repeat(Y, 2, axis=1)[::-1, ::2]),
}


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


@all_backends
@cases(PURE)
def test_fit_equals_a_plain_loop(backend, case):
    compare(case, backend)


@cases(PURE)
def test_auto_compiles_what_is_pure_by_construction(case):
    compare(case, "auto", ran=["numpy", "native"])


class Late:
    """Counts its calls, and changes its answer long after any trace."""

    def __init__(self):
        self.calls = 0

    def __call__(self, *_):
        self.calls += 1
        return 0.5 if self.calls > 8 else 1.0


def with_own_forward():
    class Model(nn.MLP):
        def forward(self, x):
            return super().forward(x) * late()

    late = Late()
    return Job(Model([3, 2], rng=0))


def with_own_call():
    class Layer(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) * late()

    late = Late()
    return Job(nn.Sequential(Layer(3, 2, rng=0), sigmoid))


def with_patched(owner, name):
    job, late = Job(), Late()
    method = getattr(owner(job), name)
    setattr(owner(job), name, lambda *args: method(*args) * late())
    return job


def with_own_optimizer():
    class Warming(optim.SGD):
        def update(self, gradient, memory, lr):
            return lr * gradient * late()

    late = Late()
    return Job(make=Warming)


def scaled(function):
    late = Late()
    return lambda *args: function(*args) * late()


IMPURE = {
    "forward": with_own_forward,
    "__call__": with_own_call,
    "patched model": lambda: with_patched(lambda job: job.model, "forward"),
    "patched layer": lambda: with_patched(lambda job: job.model.layers[1], "forward"),
    "patched optimizer": lambda: with_patched(lambda job: job.optimizer, "update"),
    "optimizer": with_own_optimizer,
    "activation": lambda: Job(mlp(activation=scaled(relu))),
    "output": lambda: Job(mlp(output=scaled(sigmoid))),
    "layer": lambda: Job(nn.Sequential(nn.Sequential(mlp(), scaled(np.tanh)))),
    "cost": lambda: Job(loss=scaled(nn.mse_loss)),
    "partial cost": lambda: Job(loss=partial(scaled(nn.mse_loss))),
}


@cases(IMPURE)
def test_auto_leaves_hand_written_code_eager(case):
    compare(case, "auto", ran=["eager"])


@pytest.mark.parametrize("make", [Late, lambda: np.random.default_rng(0).random])
def test_auto_leaves_an_op_with_side_effects_eager(make):
    draw = make()
    activation = op(lambda g, out, x: g)(lambda x: x + draw())
    assert Job(mlp(activation=activation)).run().backend == "eager"


class Residual(nn.Module):
    """Hand-written, with an embedding and a running mean."""

    def __init__(self):
        self.table, self.head = Value(X[:5]), nn.Linear(3, 2, rng=0)
        self.mean, self.scale = Value(np.zeros(3), requires_grad=False), 1.0

    def forward(self, words):
        h = self.table[words].sum(axis=1)
        self.mean.data = 0.9 * self.mean.data + 0.1 * h.data.mean(axis=0)
        return self.head(h + np.tanh(h - self.mean) * self.scale)


@all_backends
def test_a_named_backend_runs_hand_written_code(backend):
    def make_job():
        model = Residual()

        def penalised(a, y):
            return np.abs(a - y).mean() + 0.1 * (model.head.weight**2).sum()

        def halve(epoch, history):
            model.scale /= 2

        words = np.random.default_rng(0).integers(5, size=(11, 2))
        return Job(model, momentum, x=words, loss=penalised, on_epoch=halve)

    compare(make_job, backend)


@compiled_backends
def test_a_named_backend_refuses_what_it_cannot_repeat(backend):
    rng = np.random.default_rng(0)
    for activation in (lambda z: z if z.sum() > 0 else -z, lambda z: z * rng.random(z.shape)):
        with pytest.raises(TraceError):
            Job(mlp(activation=activation)).run(backend=backend)


# Callbacks


def first(job):
    return job.model.layers[0]


CHANGES = {
    "rate": lambda job, epoch: setattr(job.optimizer, "lr", 0.3 * epoch),
    "momentum": lambda job, epoch: setattr(job.optimizer, "momentum", 0.5 * (epoch % 2)),
    "momentum reset": lambda job, _: [setattr(job.optimizer, "momentum", m) for m in (0, 0.9)],
    "decay": lambda job, epoch: setattr(job.optimizer, "weight_decay", 0.1 * epoch),
    "weights": lambda job, _: setattr(first(job).weight, "data", first(job).weight.data / 2),
    "one weight": lambda job, epoch: first(job).weight.data.__setitem__((0, 0), epoch),
    "frozen": lambda job, epoch: setattr(first(job).weight, "requires_grad", epoch % 2),
    "activation": lambda job, epoch: setattr(job.model, "activation", [relu, softsign][epoch % 2]),
    "layer": lambda job, epoch: job.model.layers.insert(1, nn.Linear(4, 4, rng=epoch)),
    "cost": lambda job, _: job.options["loss"].keywords.update(reduction="sum"),
    "inputs": lambda job, _: job.options["x"].__imul__(0.5),
    "targets": lambda job, epoch: job.options["y"].__setitem__(epoch, 0.5),
    "gradients": lambda job, _: job.model(X).sum().backward(),
    "another fit": lambda job, _: job.run(epochs=1, on_epoch=None, x=-X),
}


@all_backends
@pytest.mark.parametrize("batch_size", [4, None])
@cases(CHANGES)
def test_whatever_a_callback_changes_takes_effect(backend, case, batch_size):
    def make_job():
        job = Job(make=momentum, loss=partial(nn.quadratic_cost), batch_size=batch_size)
        job.options["on_epoch"] = lambda epoch, history: case(job, epoch)
        return job

    compare(make_job, backend)


def test_auto_turns_eager_when_a_callback_brings_in_hand_written_code():
    def make_job():
        job, activation = Job(epochs=6), scaled(relu)
        job.options["on_epoch"] = lambda *_: setattr(job.model, "activation", activation)
        return job

    compare(make_job, "auto", ran=["eager"])


@all_backends
def test_a_callback_sees_each_epochs_state_and_keeps_what_it_takes(backend):
    def record(train, **options):
        job, seen = Job(make=optim.Adam), []

        def look(epoch, history):
            seen.append((epoch, len(history.loss), job.state(), first(job).weight.data))

        job.run(train, on_epoch=look, **options)
        return [np.concatenate(list(map(np.ravel, entry))) for entry in seen]

    assert_close(record(nn.fit, backend=backend), record(plain_loop))


@all_backends
@pytest.mark.parametrize(("answer", "epochs"), [(True, 2), (np.True_, 2), (False, 4), (0.1, 4)])
def test_a_callback_stops_training_by_returning_true(backend, answer, epochs):
    job, reference = Job(), Job(epochs=epochs)
    history = job.run(backend=backend, on_epoch=lambda epoch, _: answer if epoch else None)
    assert_close(history.loss, reference.run(plain_loop).loss)
    assert_close(job.state(), reference.state())


@all_backends
def test_validation_follows_each_epoch_and_trains_nothing(backend):
    job, reference, expected = Job(), Job(), []
    history = job.run(backend=backend, validation=(-X[:5], Y[:5]))
    reference.run(
        plain_loop,
        on_epoch=lambda *_: expected.append(
            nn.quadratic_cost(reference.model(-X[:5]), Y[:5]).item()
        ),
    )
    assert_close(history.val_loss, expected)
    assert_close(job.state(), reference.state())


# Randomness and resuming


@all_backends
@pytest.mark.parametrize("batch_size", [4, None])
def test_training_in_parts_equals_training_at_once(backend, batch_size):
    whole, parts = (Job(make=optim.Adam, batch_size=batch_size) for _ in range(2))
    one, other = np.random.default_rng(5), np.random.default_rng(5)
    whole.run(epochs=6, rng=one, backend=backend)
    parts.run(epochs=1, rng=other, backend=backend)
    parts.run(epochs=9, rng=other, backend=backend, on_epoch=lambda epoch, _: epoch == 1)
    parts.run(epochs=3, rng=other, backend=backend)
    assert parts.state().tolist() == whole.state().tolist()
    assert one.random() == other.random()


@all_backends
@pytest.mark.parametrize("batch_size", [None, 11, 50])
def test_a_full_batch_is_not_shuffled(backend, batch_size):
    rng = np.random.default_rng(5)
    Job().run(batch_size=batch_size, rng=rng, backend=backend)
    assert rng.random() == np.random.default_rng(5).random()


@all_backends
def test_gradients_from_before_are_ignored_and_none_are_left(backend):
    job, reference = Job(), Job()
    job.model(X).sum().backward()
    job.run(backend=backend)
    reference.run(plain_loop)
    assert_close(job.state(), reference.state())
    assert not any(param.grad.any() for param in job.model.parameters())


# Data


@all_backends
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, np.int16, np.bool_, Value])
def test_data_is_cast_to_the_models_dtype(backend, convert):
    x = (X > 0).astype(float)
    job, reference = (Job(mlp(dtype=np.float32), momentum) for _ in range(2))
    job.run(x=convert(x), y=convert(Y), backend=backend)
    reference.run(x=np.float32(x), y=np.float32(Y), backend=backend)
    assert job.state().dtype == np.float32
    assert job.state().tolist() == reference.state().tolist()


@all_backends
def test_a_table_is_taken_by_position(backend):
    pandas = pytest.importorskip("pandas")
    index = range(11, 0, -1)
    job, reference = (Job(mlp(output=None), loss=nn.softmax_cross_entropy) for _ in range(2))
    job.run(x=pandas.DataFrame(X, index), y=pandas.Series(LABELS, index), backend=backend)
    reference.run(plain_loop, y=LABELS)
    assert_close(job.state(), reference.state())


@all_backends
@pytest.mark.parametrize("width, batch_size", [(500, 50), (250, 1)])
def test_data_of_the_right_dtype_is_not_copied(backend, width, batch_size):
    x, y = np.ones((4000, width)), np.ones((4000, 2))
    job = Job(nn.MLP([width, 2], rng=0), x=x, y=y, batch_size=batch_size)
    job.run(backend=backend, epochs=1)  # loads the back end
    tracemalloc.start()
    try:
        job.run(backend=backend, epochs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < job.options["x"].nbytes / 4


def spoiled(array, number):
    array = array.astype(np.result_type(array, number))
    array[-1] = number
    return array


by_label = {"loss": nn.softmax_cross_entropy}
BAD = {
    "lengths": ({"y": Y[:10]}, "11.*10"),
    "empty": ({"x": X[:0], "y": Y[:0]}, "empty|no samples"),
    "NaN in x": ({"x": spoiled(X, np.nan)}, "NaN"),
    "NaN in y": ({"y": spoiled(Y, np.nan)}, "NaN"),
    "infinity": ({"x": spoiled(X, -np.inf)}, "inf"),
    "text": ({"x": X.astype(str)}, "text"),
    "complex": ({"x": X + 1j}, "complex"),
    "scalar": ({"x": 1.0, "y": 1.0}, "row|sample"),
    "width": ({"x": X[:, :2]}, "3 inputs"),
    "labels for rows": ({"y": LABELS}, "one_hot"),
    "large label": ({"y": spoiled(LABELS, 2)} | by_label, "labels.*got 2"),
    "negative label": ({"y": spoiled(LABELS, -1)} | by_label, "labels.*got -1"),
    "fractional label": ({"y": spoiled(LABELS, 0.5)} | by_label, "labels.*got 0.5"),
    "target past 1": ({"y": spoiled(Y, 2), "loss": nn.sigmoid_cross_entropy}, r"\[0, 1\]"),
    "validation lengths": ({"validation": (X, Y[:10])}, "11.*10"),
    "validation NaN": ({"validation": (spoiled(X, np.nan), Y)}, "NaN"),
    "validation width": ({"validation": (X[:, :2], Y)}, "3 inputs"),
    "validation label": ({"y": LABELS, "validation": (X, spoiled(LABELS, 2))} | by_label, "labels"),
    "validation share": ({"validation": 0.2}, "validation"),
    "batch of 0": ({"batch_size": 0}, "batch_size"),
    "fractional batch": ({"batch_size": 2.5}, "batch_size"),
    "negative epochs": ({"epochs": -1}, "epochs"),
    "cost by name": ({"loss": "mse"}, "loss"),
    "cost for each sample": ({"loss": lambda a, y: (a - y) ** 2}, "shape"),
    "callback": ({"on_epoch": 5}, "on_epoch"),
    "another model's optimizer": ({"optimizer": Job().optimizer}, "optimizer"),
    "optimizer's class": ({"optimizer": optim.SGD}, "optimizer"),
}


@all_backends
@cases(BAD)
def test_bad_input_is_named_before_any_weight_changes(backend, case):
    options, words = case
    job = Job(mlp(output=None), batch_size=1)
    before = job.state()
    with pytest.raises((TypeError, ValueError), match=words):
        job.run(backend=backend, **options)
    assert job.state().tolist() == before.tolist()


def test_data_too_large_for_the_models_dtype_is_refused():
    with pytest.raises(ValueError, match="inf|float32"):
        Job(mlp(dtype=np.float32)).run(x=spoiled(X, 1e300))


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="eager"):
        Job().run(backend="gpu")


@all_backends
def test_no_epochs_change_nothing(backend):
    job = Job()
    assert job.run(epochs=0, backend=backend).loss == []
    assert job.state().tolist() == Job().state().tolist()


@all_backends
def test_a_squashed_logit_is_warned_of(backend):
    with pytest.warns(UserWarning, match="output=None"):
        Job(loss=nn.softmax_cross_entropy).run(backend=backend)


# Stopping early


@all_backends
@pytest.mark.parametrize("batch_size", [4, None])
def test_divergence_stops_before_the_bad_step_and_says_where(backend, batch_size):
    def make_job():
        job = Job(nn.Linear(3, 2, rng=0), momentum, batch_size=batch_size, epochs=100)
        job.optimizer.lr = 1e9
        return job

    def finite_cost(a, y):
        cost = nn.quadratic_cost(a, y)
        if not np.isfinite(cost.item()):
            raise OverflowError
        return cost

    job, reference, epochs = make_job(), make_job(), []
    with np.errstate(all="ignore"), pytest.raises(OverflowError):
        reference.run(plain_loop, loss=finite_cost, on_epoch=lambda epoch, _: epochs.append(epoch))
    with np.errstate(all="ignore"), pytest.raises(nn.DivergedError, match="epoch") as caught:
        job.run(backend=backend)
    assert len(caught.value.history.loss) == len(epochs) > 0
    assert_close(job.state(), reference.state())


@all_backends
def test_an_error_in_a_callback_leaves_the_epochs_so_far(backend):
    job, reference = Job(make=momentum), Job(make=momentum, epochs=2)
    with pytest.raises(ZeroDivisionError):
        job.run(backend=backend, on_epoch=lambda epoch, _: 1 / (1 - epoch))
    reference.run(plain_loop)
    assert_close(job.state(), reference.state())


@all_backends
@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_leaves_the_model_at_a_step_boundary(backend, batch_size):
    # Every step takes exactly 1 from each parameter, so they are equal only between steps.
    model, ones = nn.Linear(1, 3), np.ones((64, 1))
    model.weight.data = 0
    job = Job(model, x=ones, y=ones, epochs=10**9, batch_size=batch_size)
    job.options["loss"] = lambda a, y: a.sum() / len(a)
    job.optimizer.lr = 1
    job.run(backend=backend, epochs=3)  # an import must not be interrupted
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        delay, interrupted_midway = 0.005, 0
        while interrupted_midway < 5:
            before = job.state()[0]
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                job.run(backend=backend)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert len(set(job.state())) == 1
            interrupted_midway += job.state()[0] < before
            delay *= 1.1 if job.state()[0] < before else 2
            assert delay < 20, "the steps before an interruption are lost"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.parametrize(
    ("terminal", "progress", "shown"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_the_bar_shows_on_terminals_unless_told_otherwise(terminal, progress, shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    Job().run(progress=progress)
    assert bool(stream.getvalue()) == shown


@pytest.mark.filterwarnings("error")
def test_targets_that_a_sigmoid_cannot_reach_warn():
    def train(**options):
        net = nn.MLP([2, 1], rng=0, **options)
        nn.fit(net, np.eye(2), [[25], [346]], optimizer=optim.SGD(net.parameters(), 0.1), epochs=1)

    with pytest.warns(UserWarning, match="from 25 to 346.*output=None"):
        train()
    train(output=None)  # any warning is an error
