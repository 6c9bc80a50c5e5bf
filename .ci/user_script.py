"""What a user with no extras would write. CI runs it, and type-checks it, outside the checkout."""

from importlib.util import find_spec
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import tinygrad_bp
from tinygrad_bp import Value, grad, gradcheck, jit, nn, no_grad, op, optim, sigmoid

assert "site-packages" in tinygrad_bp.__file__, "this must run against an installed package"
assert not any(map(find_spec, ["graphviz", "hypothesis", "llvmlite", "matplotlib", "pooch"]))

x = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
y = np.array([[0.0], [1.0], [1.0], [0.0]])
net = nn.MLP([2, 8, 1], rng=0)


def cost() -> Value:
    return nn.quadratic_cost(net(x), y)


report = gradcheck(cost, wrt=net)
assert report.status == "pass", report

history = nn.fit(net, x, y, optimizer=optim.Adam(net.parameters(), lr=0.1), epochs=500)
assert_type(history.loss, list[float])
assert history.backend == "numpy"
assert np.array_equal(net(x).data.round(), y)

nn.save("xor.npz", net)
restored = nn.MLP([2, 8, 1], rng=1)
nn.load("xor.npz", restored)
assert restored(x).tolist() == net(x).tolist()

w = Value([0.5, -1.0])
assert_type(sigmoid(w @ x.T).sum(), Value).backward()
assert np.allclose(w.grad, grad(lambda v: sigmoid(v @ x.T).sum())(w.data))


@op(lambda g, out, x: 3 * g * x**2)
def cube(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return x**3


class Cubic(nn.Module):
    def __init__(self) -> None:
        self.linear = nn.Linear(2, 1, rng=0)

    def forward(self, x: NDArray[np.float64]) -> Value:
        return cube(self.linear(x))


model = Cubic()
sgd = optim.SGD(model.parameters(), lr=0.1)


@jit
def step(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    sgd.zero_grad()
    loss = nn.mse_loss(model(x), y)
    loss.backward()
    sgd.step()
    return loss.item()


costs = [step(x, y) for _ in range(5)]
assert costs[-1] < costs[0] and assert_type(step.source, str)
with no_grad():
    assert_type(nn.accuracy(net(x), y), float)
print("trained and checked:", history)
