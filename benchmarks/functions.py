"""Functions to differentiate, written once for any library `xp` that resembles NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller

import numpy as np


@dataclass(frozen=True)
class Problem:
    function: Callable  # (xp, parameters, *constants)
    shapes: object  # of the parameters: one shape, or a list of them
    constants: tuple = ()  # each draws an array from a random generator
    transform: str = "grad"  # or "jacobian" or "hessian"
    target: float = 2  # against HIPS autograd: 2 where overhead dominates, 1 where arrays do

    def prepare(self, xp, tensor):
        """The function of its parameters alone, and a point at which to call it."""
        rng = np.random.default_rng(0)
        constants = [tensor(constant(rng)) for constant in self.constants]

        def draw(shape):
            return tensor(rng.normal(0, 0.3, shape))

        point = list(map(draw, self.shapes)) if isinstance(self.shapes, list) else draw(self.shapes)
        return lambda parameters: self.function(xp, parameters, *constants), point


def rosenbrock(xp, x):
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def mixture(xp, parameters, points):
    logits, means, log_scales = parameters
    z = (points[:, None, :] - means) * xp.exp(-log_scales)
    scores = logits - xp.sum(0.5 * z**2 + log_scales, axis=2)
    return len(points) * xp.logsumexp(logits, axis=0) - xp.sum(xp.logsumexp(scores, axis=1))


def recurrent(xp, parameters, sequence):
    from_input, from_state, bias = parameters
    state = xp.tanh(sequence[0] @ from_input + bias)
    for x in sequence[1:]:
        state = xp.tanh(x @ from_input + state @ from_state + bias)
    return xp.sum(state**2)


def embedding(xp, table, words):
    return xp.sum(xp.tanh(xp.mean(table[words], axis=1)) ** 2)


def residuals(xp, p, t):
    return p[0] * xp.exp(-p[1] * t) * xp.sin(p[2] * t + p[3]) + p[4] - t


def logistic_regression(xp, w, x, signs):
    return xp.mean(xp.log1p(xp.exp(-signs * (x @ w)))) + 0.01 * xp.sum(w**2)


def normal(*shape):
    return methodcaller("standard_normal", shape)


GRADIENTS = {
    "rosenbrock-10": Problem(rosenbrock, 10),
    "rosenbrock-100000": Problem(rosenbrock, 100_000, target=1),
    "mixture": Problem(mixture, [3, (3, 2), (3, 2)], (normal(100, 2),)),
    "recurrent": Problem(recurrent, [(8, 16), (16, 16), 16], (normal(30, 4, 8),)),
    "embedding": Problem(
        embedding, (10_000, 32), (methodcaller("integers", 10_000, size=(128, 16)),), target=1
    ),
    "tall-jacobian": Problem(residuals, 5, (normal(10_000),), "jacobian", target=1),
    "hessian-100": Problem(rosenbrock, 100, transform="hessian"),
}
OBJECTIVES = {
    "rosenbrock-10": Problem(rosenbrock, 10),
    "logistic": Problem(
        logistic_regression, 10, (normal(200, 10), methodcaller("choice", [-1.0, 1.0], 200))
    ),
}


def chain(Value):
    """200 additions and multiplications."""
    x = total = Value(0.5)
    for _ in range(100):
        total = total * x + x
    total.backward()
    return x.grad


def neurons(Value):
    """A 4-8-1 ReLU network of scalars, as micrograd's users write it."""
    hidden = [[Value(0.1 * (row - column)) for column in range(5)] for row in range(8)]
    outputs = [
        sum((w * x for w, x in zip(weights, (1.0, -2.0, 0.5, 3.0), strict=True)), bias).relu()
        for bias, *weights in hidden
    ]
    ((sum(outputs) - 1) ** 2).backward()
    return [[w.grad for w in row] for row in hidden]


SCALAR_GRAPHS = {"chain": chain, "neurons": neurons}
