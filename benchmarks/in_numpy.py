"""Backpropagation written by hand, and the matrix products alone."""

from functools import partial

import numpy as np

from .networks import Learner

np.seterr(over="ignore")  # of exp in a saturated sigmoid, which still comes out right

# Each activation, and its slope in terms of its output.
ACTIVATIONS = {
    "sigmoid": (lambda z: 1 / (1 + np.exp(-z)), lambda a: a * (1 - a)),
    "tanh": (np.tanh, lambda a: 1 - a * a),
    "relu": (lambda z: np.maximum(z, 0), lambda a: a > 0),
    "softsign": (lambda z: z / (1 + np.abs(z)), lambda a: (1 - np.abs(a)) ** 2),
}


def softmax(z):
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def forward_pass(net, weights):
    """A function from inputs to the activations of every layer."""
    last = ACTIVATIONS["sigmoid"][0] if net.cost == "quadratic" else softmax
    functions = [ACTIVATIONS[net.activation][0]] * (len(net.sizes) - 2) + [last]
    layers = list(zip(net.layers(weights), functions, strict=True))

    def forward(x):
        found = [x]
        for (matrix, bias), function in layers:
            found.append(
                function(found[-1] @ matrix if bias is None else found[-1] @ matrix + bias)
            )
        return found

    return forward


def learner(net):
    weights = net.weights()
    forward, layers = forward_pass(net, weights), net.layers(weights)
    slope, count = ACTIVATIONS[net.activation][1], 0
    means, squares = ({id(w): np.zeros_like(w) for w in weights} for _ in range(2))
    # Except under Adam, the rate can multiply the error, which is the smallest array.
    scale = (1 if net.optimizer == "adam" else net.lr) / net.batch

    def momentum(w, gradient):
        velocity = means[id(w)]
        velocity *= 0.9
        velocity += gradient
        w -= velocity

    def adam(w, gradient):
        mean, square = means[id(w)], squares[id(w)]
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        correction = (1 - 0.999**count) ** 0.5
        w -= net.lr * correction / (1 - 0.9**count) * mean / (np.sqrt(square) + 1e-8 * correction)

    update = {"sgd": np.ndarray.__isub__, "momentum": momentum, "adam": adam}[net.optimizer]

    def step(x, y):
        nonlocal count
        count += 1
        inputs = forward(x)
        a = inputs.pop()
        error = (a - y) * scale if net.cost == "softmax" else (a - y) * scale * a * (1 - a)
        for matrix, bias in reversed(layers):
            a = inputs.pop()
            gradient = a.T @ error
            if bias is not None:
                update(bias, error.sum(axis=0))
            if inputs:
                error = (error @ matrix.T) * slope(a)
            update(matrix, gradient)

    return Learner(lambda: [w.copy() for w in weights], step)


def products(net):
    """The products of a step on one fixed batch, into ready buffers. It learns nothing."""
    calls = []
    for number, (matrix, _) in enumerate(net.layers(net.weights())):
        a, z = (np.ones((net.batch, width), net.dtype) for width in matrix.shape)
        pairs = [(a, matrix), (a.T, z)] + ([(z, matrix.T)] if number else [])
        calls += [partial(left.dot, right, left @ right) for left, right in pairs]

    def train(x, y, rng, rounds):
        for _ in range(rounds * net.steps):
            for call in calls:
                call()

    return Learner(lambda: None, train=train)


def predictor(net, x):
    forward = forward_pass(net, net.weights())
    return lambda: forward(x)[-1]
