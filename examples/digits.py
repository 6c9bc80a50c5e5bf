"""Classify the 8x8 digits that come with scikit-learn, and save a picture of the result."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

from tinygrad_bp import nn, optim, relu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="digits.png", metavar="FILE")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    x = pixels / 16
    held_out, train = np.split(rng.permutation(len(x)), [len(x) // 5])

    net = nn.MLP([64, 64, 10], activation=relu, output=None, init="he", rng=rng)
    print(f"training {net} on {len(train):,} images")
    history = nn.fit(
        net,
        x[train],
        labels[train],
        loss=nn.softmax_cross_entropy,
        optimizer=optim.Adam(net.parameters(), lr=3e-3),
        epochs=50,
        batch_size=32,
        rng=rng,
        validation=(x[held_out], labels[held_out]),
        progress=True,
    )
    logits = net(x[held_out])
    accuracy = nn.accuracy(logits, labels[held_out])
    print(f"accuracy on {len(held_out)} held-out images: {accuracy:.2%}")

    left, right = plt.figure(figsize=(9, 3.6), layout="constrained").subfigures(1, 2)
    history.plot(left.subplots())
    left.suptitle(f"Held-out accuracy: {accuracy:.1%}")
    right.suptitle("Held-out images and the network's answers")
    answers = logits.argmax(axis=1)
    for ax, index, answer in zip(right.subplots(3, 6).flat, held_out, answers, strict=False):
        ax.imshow(x[index].reshape(8, 8), cmap="gray_r")
        ax.set_title(answer, color="black" if answer == labels[index] else "red")
        ax.set_axis_off()
    plt.savefig(args.plot)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
