"""The error δ fades on its way back through sigmoid layers, and survives ReLU layers.

Each sigmoid multiplies δ by its slope, which is at most 1/4.
"""

import argparse

import numpy as np

from tinygrad_bp import nn, relu, sigmoid, viz


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="vanishing_gradients.png", metavar="FILE")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 32))
    y = (x[:, :1] > 0).astype(float)

    ax = None
    for activation, init in ((sigmoid, "glorot"), (np.tanh, "glorot"), (relu, "he")):
        net = nn.MLP([32] * 10 + [1], activation=activation, init=init, rng=rng)
        deltas = nn.deltas(net, x, y)
        ax = viz.plot_deltas(deltas, ax, label=f"{activation.__name__}, {init} weights")
        ratio = np.linalg.norm(deltas[0]) / np.linalg.norm(deltas[-2])
        print(f"{activation.__name__:8} δ of the first hidden layer / δ of the last: {ratio:.1e}")
    ax.set_title("δ in a ten-layer network, before training")
    ax.figure.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
