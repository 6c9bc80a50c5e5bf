"""The workloads in JAX, always compiled."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from .networks import Learner

jax.config.update("jax_enable_x64", True)
jax.devices()  # starting up does not count as compiling

XP = SimpleNamespace(**vars(jnp), logsumexp=jax.nn.logsumexp)
ACTIVATIONS = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "softsign": jax.nn.soft_sign,
}


def forward(net, weights, x):
    for number, (matrix, bias) in enumerate(net.layers(weights)):
        x = (ACTIVATIONS[net.activation](x) if number else x) @ matrix
        x = x if bias is None else x + bias
    return jax.nn.sigmoid(x) if net.cost == "quadratic" else x


def cost(net, weights, x, y):
    a = forward(net, weights, x)
    terms = 0.5 * (a - y) ** 2 if net.cost == "quadratic" else -y * jax.nn.log_softmax(a)
    return terms.sum() / len(x)


def update(net, state, x, y):
    weights, *memory = state
    steps = jax.grad(partial(cost, net))(weights, x, y)
    if net.optimizer == "momentum":
        steps = jax.tree.map(lambda v, g: 0.9 * v + g, memory[0], steps)
        memory = [steps]
    elif net.optimizer == "adam":
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, memory[0], steps)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, memory[1], steps)
        memory = [means, squares, count := memory[2] + 1]
        first, second = 1 / (1 - 0.9**count), 1 / (1 - 0.999**count)
        steps = jax.tree.map(lambda m, s: m * first / (jnp.sqrt(s * second) + 1e-8), means, squares)
    return [jax.tree.map(lambda w, step: w - net.lr * step, weights, steps), *memory]


def learner(net, scan=False):
    weights = net.weights()
    zeros = [np.zeros_like(w) for w in weights]
    memory = {"sgd": [], "momentum": [zeros], "adam": [zeros, zeros, np.zeros((), net.dtype)]}
    state = jax.device_put([weights, *memory[net.optimizer]], may_alias=False)
    # Donating the state saves a copy, which pays only where the state is large.
    one_step = jax.jit(partial(update, net), donate_argnums=(0,) if net.flops > 2e6 else ())

    @jax.jit
    def one_round(state, x, y, batches):
        def body(state, rows):
            return update(net, state, *((x, y) if rows is None else (x[rows], y[rows]))), None

        return jax.lax.scan(body, state, batches, net.steps if batches is None else None)[0]

    def step(x, y):
        nonlocal state
        state = one_step(state, x, y)

    def train(x, y, rng, rounds):
        nonlocal state
        for _ in range(rounds):
            batches = None if net.full_batch else rng.permutation(len(x)).reshape(-1, net.batch)
            state = one_round(state, x, y, batches)

    def wait():
        jax.block_until_ready(state)

    found = Learner(lambda: list(map(np.array, state[0])), step, None, jax.device_put, wait)
    if scan:
        found.train = train
    return found


def finished(function, *args):
    compiled = jax.jit(function)
    if isinstance(jax.eval_shape(function, *args), list):
        return lambda: jax.block_until_ready(compiled(*args))
    return lambda: compiled(*args).block_until_ready()


def predictor(net, x):
    return finished(partial(forward, net), *jax.device_put([net.weights(), x]))


def derivative(problem):
    function, point = problem.prepare(XP, jax.device_put)
    transform = {"grad": jax.grad, "jacobian": jax.jacfwd, "hessian": jax.hessian}
    return finished(transform[problem.transform](function), point)


def objective(problem):
    function, point = problem.prepare(XP, np.asarray)
    compiled = jax.jit(jax.value_and_grad(function))

    def for_scipy():
        value, gradient = compiled(point)
        return float(value), np.asarray(gradient)

    return for_scipy
