"""Backpropagation written out for sigmoid networks. It must import nothing of the library.

A network is a list of (weights, bias) pairs; a bias may be None.
"""

import numpy as np


def activations(network, x):
    found = [x]
    for weights, bias in network:
        z = found[-1] @ weights + (0 if bias is None else bias)
        found.append(1 / (1 + np.exp(-z)))
    return found


def backpropagate(network, x, y, reduction):
    """The cost, each layer's error, and each layer's (weight gradient, bias gradient)."""
    share = 1 / len(x) if reduction == "mean" else 1
    a = activations(network, x)
    errors = [share * (a[-1] - y) * a[-1] * (1 - a[-1])]
    for layer in range(len(network) - 1, 0, -1):
        errors.insert(0, (errors[0] @ network[layer][0].T) * a[layer] * (1 - a[layer]))
    gradients = [(a[layer].T @ error, error.sum(axis=0)) for layer, error in enumerate(errors)]
    return share * 0.5 * np.sum((a[-1] - y) ** 2), errors, gradients


def descend(network, batches, rate, reduction):
    """The network after one update a batch, and the cost before each update."""
    costs = []
    for x, y in batches:
        cost, _, gradients = backpropagate(network, x, y, reduction)
        costs.append(cost)
        network = [
            (weights - rate * by_weights, None if bias is None else bias - rate * by_bias)
            for (weights, bias), (by_weights, by_bias) in zip(network, gradients, strict=True)
        ]
    return network, costs


def shuffled_batches(x, y, batch_size, epochs, seed):
    rng = np.random.default_rng(seed)
    for _ in range(epochs):
        order = rng.permutation(len(x))
        for start in range(0, len(x), batch_size):
            rows = order[start : start + batch_size]
            yield x[rows], y[rows]
