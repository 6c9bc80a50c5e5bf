"""A 3-4-1 sigmoid network without biases learns five patterns. Saves its cost curve."""

import argparse
from functools import partial

import numpy as np

from tinygrad_bp import nn, optim

X = np.array([[0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 0], [1, 0, 1]], dtype=float)
Y = np.array([[0], [1], [0], [1], [1]], dtype=float)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=50_000)
    parser.add_argument("--plot", default="three_four_one.png", metavar="FILE")
    args = parser.parse_args()

    net = nn.MLP([3, 4, 1], bias=False, init="uniform", rng=0)
    cost = partial(nn.quadratic_cost, reduction="sum")
    optimizer = optim.SGD(net.parameters(), lr=0.1)

    def report(updates):
        outputs = net(X)
        print(f"{updates:6} updates  cost {cost(outputs, Y):.9e}  outputs {outputs[:, 0]:.3f}")

    def every_hundredth(epoch, history):
        if len(history.loss) % 100 == 0:
            report(len(history.loss))

    report(0)
    history = nn.fit(
        net,
        X,
        Y,
        loss=cost,
        optimizer=optimizer,
        epochs=args.updates,
        on_epoch=every_hundredth,
        progress=False,
    )
    ax = history.plot()
    ax.set(title="3-4-1, full batch, η = 0.1", xlabel="update")
    ax.figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
