"""Random graphs of built-in ops, in which one rule can be broken in a known way."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import tinygrad_bp as tg
from tinygrad_bp.core.sweep import Sweep

SHAPE = (3, 3)

# Each makes a matrix of moderate size from two others.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b[0],
    lambda a, b: a * b,
    lambda a, b: a / (1.5 + b * b),
    lambda a, b: a @ b / 2,
    lambda a, b: np.maximum(a, b + 0.01),
    lambda a, b: np.where(a > 0.1, np.sqrt(a), b),
    lambda a, b: np.logaddexp(a, b),
    lambda a, b: np.hypot(a, b + 1),
    lambda a, b: np.concatenate([a, b])[[4, 0, 4]],
    lambda a, b: np.stack([a, b]).mean(axis=0),
    lambda a, b: np.linalg.solve(np.tanh(a) + 4 * np.eye(3), b),
    lambda a, b: (1 + a * a) ** np.sin(b),
    lambda a, b: np.tanh(a),
    lambda a, b: tg.sigmoid(a),
    lambda a, b: tg.relu(a - 0.05) + b / 3,
    lambda a, b: tg.softplus(a),
    lambda a, b: tg.softmax(a),
    lambda a, b: tg.log_softmax(a, axis=0),
    lambda a, b: a - tg.logsumexp(b, axis=1),
    lambda a, b: np.exp(np.cos(a)),
    lambda a, b: np.log(0.5 + abs(a - 0.03)),
    lambda a, b: a.T,
    lambda a, b: np.cumsum(a, axis=1) / 2,
    lambda a, b: a * b.max(axis=1, keepdims=True),
    lambda a, b: a + np.arctan(b).prod(axis=0),
    lambda a, b: np.roll(a, 1).reshape(9)[::-1].reshape(SHAPE),
]


def one_element(rule, g, *args, **params):
    gradient = np.array(rule(g, *args, **params))
    gradient.flat[abs(gradient).argmax()] *= 1.05
    return gradient


def reordered(rule, *args, **params):
    gradient = rule(*args, **params)
    return gradient.T.reshape(gradient.shape)


SLIPS = {
    "sign": lambda rule, *args, **params: -rule(*args, **params),
    "doubled": lambda rule, *args, **params: 2 * rule(*args, **params),
    "third": lambda rule, *args, **params: rule(*args, **params) / 3,
    "1e-5": lambda rule, *args, **params: (1 + 1e-5) * rule(*args, **params),
    "zero": lambda rule, *args, **params: 0 * rule(*args, **params),
    "g ignored": lambda rule, g, *args, **params: rule(np.ones_like(g), *args, **params),
    "one element": one_element,
    "transposed": reordered,
}


class Mutant(NamedTuple):
    f: object
    inputs: list
    op: tg.Op
    position: int
    slip: str

    @contextmanager
    def planted(self):
        """Break the rule for the length of a `with` block."""
        rules, at = self.op.rules, 0 if self.op.variadic else self.position

        def broken(*args, **params):
            if not self.op.variadic:
                return SLIPS[self.slip](rules[at], *args, **params)
            parts = list(rules[0](*args, **params))
            parts[self.position] = SLIPS[self.slip](
                lambda *a, **p: rules[0](*a, **p)[self.position], *args, **params
            )
            return parts

        self.op.rules = (*rules[:at], broken, *rules[at + 1 :])
        try:
            yield
        finally:
            self.op.rules = rules


def random_graph(rng):
    """A scalar function of two matrices, and a point."""
    steps = [(STEPS[rng.integers(len(STEPS))], rng.integers(2 + at)) for at in range(5)]
    weights = rng.standard_normal(SHAPE)

    def f(x, y):
        made = [x, y]
        for step, other in steps:
            made.append(step(made[-1], made[other]))
        return (made[-1] * weights).sum()

    return f, list(rng.standard_normal((2, *SHAPE)))


def mutant(seed):
    """A graph with a slip that changes its gradient, as seen without the checker."""
    rng = np.random.default_rng(seed)
    while True:
        f, inputs = random_graph(rng)
        with np.errstate(all="ignore"):
            nodes = [node for node in Sweep([f(*map(tg.Value, inputs))]).nodes if node._edges]
            node = nodes[rng.integers(len(nodes))]
            slip = list(SLIPS)[rng.integers(len(SLIPS))]
            found = Mutant(f, inputs, node._op, int(rng.choice(node._edges)), slip)
            right = np.array(tg.grad(f, (0, 1))(*inputs))
            with found.planted():
                wrong = np.array(tg.grad(f, (0, 1))(*inputs))
        if abs(wrong - right).max() > 1e-6 * abs(right).max() > 1e-12:
            return found
