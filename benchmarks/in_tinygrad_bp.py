"""The workloads in this library, through its public names alone."""

import gc
import sys
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np

import tinygrad_bp
from tinygrad_bp import Value, nn, no_grad, op, optim, relu, sigmoid

from .networks import Learner

XP = SimpleNamespace(**vars(np), logsumexp=tinygrad_bp.logsumexp)


@op(lambda g, out, x: g * (1 - np.abs(out)) ** 2)
def softsign(x):
    return x / (1 + np.abs(x))


ACTIVATIONS = {"sigmoid": sigmoid, "tanh": np.tanh, "relu": relu, "softsign": softsign}
COSTS = {"quadratic": nn.quadratic_cost, "softmax": nn.softmax_cross_entropy}
OPTIMIZERS = {"sgd": optim.SGD, "momentum": partial(optim.SGD, momentum=0.9), "adam": optim.Adam}


def on(backend, function):
    return function if backend == "eager" else tinygrad_bp.jit(function, backend=backend)


def model_of(net):
    model = nn.MLP(
        net.sizes,
        activation=ACTIVATIONS[net.activation],
        output=sigmoid if net.cost == "quadratic" else None,
        bias=net.bias,
        dtype=net.dtype,
    )
    for param, weights in zip(model.parameters(), net.weights(), strict=True):
        param.data = weights
    return model


def learner(net, backend):
    if backend == "native":
        import llvmlite.binding  # noqa: F401  (no library's import counts as compiling)
    model, cost = model_of(net), COSTS[net.cost]
    optimizer = OPTIMIZERS[net.optimizer](model.parameters(), lr=net.lr)
    fit = partial(nn.fit, model, loss=cost, optimizer=optimizer, backend=backend, progress=False)

    def step(x, y):
        optimizer.zero_grad()
        cost(model(x), y).backward()
        optimizer.step()

    def train(x, y, rng, rounds):
        if net.full_batch:
            fit(x, y, epochs=rounds * net.steps)
        else:
            fit(x, y, epochs=rounds, batch_size=net.batch, rng=rng)

    return Learner(lambda: [p.data.copy() for p in model.parameters()], on(backend, step), train)


def predictor(net, x, backend):
    model = model_of(net)

    def predict(x):
        with no_grad():
            return model(x)

    return partial(on(backend, predict), x)


def derivative(problem, backend):
    function, point = problem.prepare(XP, np.asarray)
    return partial(on(backend, getattr(tinygrad_bp, problem.transform)(function)), point)


def objective(problem, backend):
    function, point = problem.prepare(XP, np.asarray)
    return partial(on(backend, tinygrad_bp.value_and_grad(function)), point)


def scalars(graph):
    return partial(graph, Value)


def element_loop(length):
    x = Value(np.ones(1000 * length))  # so large that a pass over it for each read would show
    return sum(x[at] for at in range(length)).backward


def objects_kept(net, steps, backend):
    """How many more live objects, arrays included, `steps` steps leave than 500 do.

    The garbage collector is off. The steps are taken once by hand and once by `fit`.
    """
    found, (x, y) = learner(net, backend), net.data()
    gc.disable()

    def growth(steps):
        before = sys.getallocatedblocks()
        for _ in range(steps):
            found.step(x[: net.batch], y[: net.batch])
        found.train(x, y, 0, steps // net.steps)
        return sys.getallocatedblocks() - before

    growth(500)  # imports and compiles
    return -growth(500) + growth(steps)


def share_of_data(net, rows, backend):
    """The peak of what `fit` allocates, as a share of the size of its data."""
    found, (x, y) = learner(net, backend), net.data()
    found.train(x, y, 0, 1)  # imports what it needs
    x, y = np.resize(x, (rows, x.shape[1])), np.resize(y, (rows, y.shape[1]))
    tracemalloc.start()
    found.train(x, y, 0, 1)
    return tracemalloc.get_traced_memory()[1] / x.nbytes
