"""Gradient checks of a whole network, with a right or a wrong activation, here and in PyTorch."""

import numpy as np

from .networks import SMALL, Network

# Each is a network, and whether the rule of its activation is right.
CHECKS = {
    "784-30-10-right": (SMALL, True),
    "784-30-10-wrong": (SMALL, False),
}
LARGE_CHECKS = {
    "784-1260-10-right": (Network((784, 1260, 10), 10), True),
    "784-1260-10-wrong": (Network((784, 1260, 10), 10), False),
}


def _rule(right):
    return lambda g, out, *_: g * out * (1 - out if right else 1 + out)


def _batch(net):
    return [part[: net.batch].astype(np.float64) for part in net.data()]


def ours(net, right):
    from tinygrad_bp import gradcheck, nn, op

    squash = op(_rule(right), name="squash")(lambda x: 1 / (1 + np.exp(-x)))
    model, (x, y) = nn.MLP(net.sizes, activation=squash), _batch(net)
    for param, weights in zip(model.parameters(), net.weights(), strict=True):
        param.data = weights

    def check():
        report = gradcheck(lambda: nn.quadratic_cost(model(x), y), wrt=model)
        assert report if right else report.culprit.op == "squash", report

    return check


def pytorch(net, right, fast_mode):
    import torch

    class Squash(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(out := torch.sigmoid(x))
            return out

        @staticmethod
        def backward(context, g):
            return _rule(right)(g, *context.saved_tensors)

    x, y = map(torch.tensor, _batch(net))
    weights = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in net.weights()]

    def cost(w1, b1, w2, b2):
        a = torch.sigmoid(Squash.apply(x @ w1 + b1) @ w2 + b2)
        return ((a - y) ** 2).sum() / (2 * net.batch)

    def check():
        passed = torch.autograd.gradcheck(cost, weights, fast_mode=fast_mode, raise_exception=False)
        assert passed == right

    return check
