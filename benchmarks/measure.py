"""Ways to time a workload. Each returns a `Measurement`.

Run as a module, this is the process of one contender: it reads its jobs from standard input.
"""

import pickle
import sys
import traceback
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from time import perf_counter

import numpy as np

from . import networks

SECONDS, REPEATS = (0.002, 1) if "--quick" in sys.argv else (0.08, 3)  # for each timing


@dataclass
class Measurement:
    amount: float  # seconds, unless the section says otherwise
    result: list | None = None  # arrays that every contender must agree on
    setup: float | None = None  # seconds of the first call beyond its steps: tracing and compiling


def clock(function, *args):
    start = perf_counter()
    function(*args)
    return perf_counter() - start


def per_unit(run):
    """The seconds that each further unit adds to `run(units)`, so that set-up cancels out."""
    short, extra = min(clock(run, 1), clock(run, 1)), 2
    while (long := clock(run, 1 + extra)) - short < SECONDS:
        extra = int(extra * min(max(1.3 * SECONDS / max(long - short, 1e-9), 1.5), 8))
    for _ in range(REPEATS):
        long = min(long, clock(run, 1 + extra))
        short = min(short, clock(run, 1))
    # A difference far below what was aimed at means that a disturbance ended the search early.
    return (long - short) / extra if long - short > SECONDS / 3 else per_unit(run)


def per_call(function, wait=lambda: None):
    def run(calls):
        for _ in range(calls):
            function()
        wait()

    return per_unit(run)


def call(make, *workload):
    function = make(*workload)
    for _ in range(3):  # past any tracing
        result = function()
    parts = result if isinstance(result, list | tuple) else [result]
    arrays = None if result is None else [np.array(part, ndmin=1) for part in map(_bare, parts)]
    return Measurement(per_call(function), arrays)


def once(make, *workload):
    """For work that may take seconds: one call, or the better of two if it is quick."""
    function = make(*workload)
    first = clock(function)
    return Measurement(first if first > 2 else min(first, clock(function)))


def _bare(x):
    return x.detach().tolist() if hasattr(x, "detach") else x


def prediction(make, net, rows):
    return call(make, net, np.random.default_rng(0).random((rows, net.sizes[0]), net.dtype))


def step(make, net):
    """A step on one fixed batch, which the library already holds."""
    learner = make(net)
    function = partial(learner.step, *(learner.tensor(part[: net.batch]) for part in net.data()))
    for _ in range(8):
        function()
    change = _change(net, learner)
    return Measurement(per_call(function, learner.wait), change)


def fit(make, net):
    """A step of training on shuffled batches, shuffling and gathering included."""
    learner = make(net)
    train = _training(net, learner)
    first = clock(train, 1)
    change = _change(net, learner)
    # Threads take a tenth of a second to settle, so where they are used a unit is longer than that.
    rounds = int(4 * SECONDS / clock(train, 1)) + 1 if net.flops > 1e7 else 1
    seconds = per_unit(lambda units: train(units * rounds)) / rounds
    return Measurement(seconds / net.steps, change, max(first - seconds, 0))


def whole_run(make, net, rounds):
    """Train once. The caller times the process."""
    learner = make(net)
    _training(net, learner)(rounds)
    if net.source != "mnist":
        return Measurement(0, _change(net, learner))
    # So long a run in float32 is chaotic: only the accuracy can be compared.
    from .in_numpy import forward_pass

    x, labels = networks.mnist("t10k", 10_000)
    outputs = forward_pass(net, learner.weights())(x)[-1]
    return Measurement(0, [np.float32(np.mean(outputs.argmax(axis=1) == labels))])


def plain(function, *workload):
    return Measurement(function(*workload))


def _change(net, learner):
    """How far the weights have moved. The weights themselves would agree even without training."""
    weights = learner.weights()
    return weights and [now - first for now, first in zip(weights, net.weights(), strict=True)]


def _training(net, learner):
    def loop(x, y, rng, rounds):
        for _ in range(rounds):
            if net.full_batch:
                for _ in range(net.steps):
                    learner.step(x, y)
            else:
                for rows in rng.permutation(len(x)).reshape(-1, net.batch):
                    learner.step(x.take(rows, 0), y.take(rows, 0))

    data, rng = net.data(), np.random.default_rng(2)
    if learner.train or net.full_batch:  # otherwise NumPy gathers the batches
        data = [learner.tensor(part) for part in data]

    def train(rounds):
        (learner.train or loop)(*data, rng, rounds)
        learner.wait()

    return train


def main():
    method, library, function, options, workloads = pickle.load(sys.stdin.buffer)
    make = partial(getattr(import_module(f"benchmarks.in_{library}"), function), **options)
    found = {}
    for name, workload in workloads.items():
        try:
            found[name] = vars(globals()[method](make, *workload))
        except Exception:  # the other workloads are still worth having
            traceback.print_exc()
    pickle.dump(found, sys.stdout.buffer)


if __name__ == "__main__":
    main()
