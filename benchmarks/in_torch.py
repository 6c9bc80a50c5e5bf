"""The workloads in eager PyTorch, with plain tensors, which cost less than its modules."""

from functools import partial

import torch
from torch.nn import functional

from .networks import Learner

ACTIVATIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "softsign": functional.softsign,
}


def forward_pass(net, weights):
    *hidden, last = net.layers(weights)
    activation, squash = ACTIVATIONS[net.activation], net.cost == "quadratic"

    def forward(x):
        for matrix, bias in hidden:
            x = activation(x @ matrix if bias is None else torch.addmm(bias, x, matrix))
        z = x @ last[0] if last[1] is None else torch.addmm(last[1], x, last[0])
        return torch.sigmoid(z) if squash else z

    return forward


def learner(net):
    weights = [torch.tensor(array, requires_grad=True) for array in net.weights()]
    forward, optimizer = forward_pass(net, weights), None
    if net.optimizer == "momentum":
        optimizer = torch.optim.SGD(weights, net.lr, momentum=0.9, fused=True)
    elif net.optimizer == "adam":
        optimizer = torch.optim.Adam(weights, net.lr, fused=True)

    def step(x, y):
        if net.cost == "quadratic":
            (functional.mse_loss(forward(x), y, reduction="sum") * (0.5 / net.batch)).backward()
        else:
            functional.cross_entropy(forward(x), y).backward()
        if optimizer is not None:
            optimizer.step()
            return optimizer.zero_grad()
        with torch.no_grad():  # quicker than torch.optim.SGD
            for w in weights:
                w.sub_(w.grad, alpha=net.lr)
                w.grad = None

    def train(x, y, rng, rounds):
        for _ in range(rounds):
            if net.full_batch:
                for _ in range(net.steps):
                    step(x, y)
            else:
                for rows in torch.from_numpy(rng.permutation(len(x))).split(net.batch):
                    step(x.index_select(0, rows), y.index_select(0, rows))

    return Learner(lambda: [w.detach().numpy().copy() for w in weights], step, train, torch.tensor)


def predictor(net, x):
    return partial(forward_pass(net, list(map(torch.tensor, net.weights()))), torch.tensor(x))


def derivative(problem):
    function, point = problem.prepare(torch, torch.tensor)
    if problem.transform != "grad":
        transform = {"jacobian": torch.func.jacfwd, "hessian": torch.func.hessian}
        return partial(transform[problem.transform](function), point)
    leaves = [x.requires_grad_() for x in (point if isinstance(point, list) else [point])]
    return lambda: torch.autograd.grad(function(point), leaves)
