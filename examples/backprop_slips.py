"""Plant the classic slips in hand-written backpropagation, and watch gradcheck catch each one."""

from functools import partial

import numpy as np

from tinygrad_bp import gradcheck, nn, op

rng = np.random.default_rng(0)
x, y = rng.standard_normal((8, 3)), rng.random((8, 4))
w1, b1, w2 = rng.standard_normal((3, 4)), rng.standard_normal(4), rng.standard_normal((4, 4))


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def cost(w1, b1, w2):
    a2 = sigmoid(sigmoid(x @ w1 + b1) @ w2)
    return 0.5 * np.sum((a2 - y) ** 2) / len(x)


def backprop(w1, b1, w2, slip=None):
    z1 = x @ w1 + b1
    a1 = sigmoid(z1)
    a2 = sigmoid(a1 @ w2)

    error = y - a2 if slip == "y - a for a - y" else a2 - y
    if slip == "the half of the cost forgotten":
        error = 2 * error
    delta2 = error * a2 * (1 - a2) / (1 if slip == "summed where the cost averages" else len(x))
    grad_w2 = delta2.T @ a1 if slip == "outer product the wrong way round" else a1.T @ delta2

    if slip == "w2 updated before it is used":
        w2 = w2 - 0.01 * grad_w2
    back = delta2 @ (w2 if slip == "transpose forgotten" else w2.T)
    delta1 = back * (z1 * (1 - z1) if slip == "z for a in the slope" else a1 * (1 - a1))
    grad_b1 = delta1[-1] if slip == "bias overwritten by each sample" else delta1.sum(axis=0)
    return x.T @ delta1, grad_b1, grad_w2


SLIPS = [
    "y - a for a - y",
    "the half of the cost forgotten",
    "summed where the cost averages",
    "outer product the wrong way round",
    "w2 updated before it is used",
    "transpose forgotten",
    "z for a in the slope",
    "bias overwritten by each sample",
]

report = gradcheck(cost, w1, b1, w2, grad=backprop)
print(f"With no slip:\n{report}\n")
assert report

for slip in SLIPS:
    report = gradcheck(cost, w1, b1, w2, grad=partial(backprop, slip=slip))
    assert report.status == "fail"
    wrong = ", ".join(row.name for row in report.rows if row.status == "fail")
    print(f"{slip}\n  caught in {wrong}; relative error {report.worst.error:.1e}")
    if report.culprit.slip:
        print(f"  diagnosis: {report.culprit.slip}")


# Written as an op, a slip is traced to its rule, however deep in a network it sits.
@op(lambda g, out, z: g * z * (1 - z))
def my_sigmoid(z):
    return sigmoid(z)


net = nn.MLP([3, 5, 5, 4], activation=my_sigmoid, rng=0)
report = gradcheck(lambda: nn.quadratic_cost(net(x), y), wrt=net)
print(f"\nWith a wrong op in a network:\n{report}")
assert report.culprit.op == "my_sigmoid"
