"""Solve u'' + u' + 4u = 0, with u(0) = 1 and u'(0) = 0, by training a network on the equation.

There is no data. The cost holds derivatives of the network by its input, and `backward()`
differentiates those once more, by the weights.
"""

import numpy as np

from tinygrad_bp import grad, jit, nn, optim

STEPS = 4000


def derivative(f):
    """Each row of f(t) depends on its own t alone, so one gradient gives the slope of all."""
    return grad(lambda t: f(t).sum())


def exact(t):
    frequency = np.sqrt(15) / 2
    return np.exp(-t / 2) * (np.cos(frequency * t) + np.sin(frequency * t) / (2 * frequency))


def main():
    net = nn.MLP([1, 16, 16, 1], activation=np.tanh, output=None, rng=0)
    optimizer = optim.Adam(net.parameters(), lr=0.02)

    def u(t):
        return 1 + t**2 / (1 + t**2) * net(t - 1)  # meets both initial conditions, whatever net is

    velocity = derivative(u)
    acceleration = derivative(velocity)

    @jit
    def step(t):
        optimizer.zero_grad()
        cost = np.mean((acceleration(t) + velocity(t) + 4 * u(t)) ** 2)
        cost.backward()
        optimizer.step()
        return cost.item()

    points = np.linspace(0, 4, 48)[:, None]
    for number in range(STEPS + 1):
        optimizer.lr = 0.02 * 0.1 ** (number / STEPS)
        cost = step(points)
        if number % 500 == 0:
            print(f"step {number:4}   mean squared residual {cost:.2e}")

    t = np.linspace(0, 4, 400)[:, None]
    error = np.abs(u(t).data - exact(t)).max()
    print(f"largest error against the exact solution: {error:.1e}")
    assert error < 0.01


if __name__ == "__main__":
    main()
