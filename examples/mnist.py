"""Classify the MNIST digits.

By default, 784-30-10 with the settings of Nielsen's "Neural Networks and Deep Learning", ch. 1.
With --wide, 784-800-10 with ReLU and cross-entropy. Try other settings under --holdout, which
scores on the last sixth of the training images and leaves the test set alone.
"""

import argparse
import math

import numpy as np

from tinygrad_bp import datasets, nn, optim, relu


def train_classic(x, labels, epochs, rng):
    net = nn.MLP([784, 30, 10], rng=rng, dtype=np.float32)
    optimizer = optim.SGD(net.parameters(), lr=3.0)
    targets = nn.one_hot(labels, 10)
    return net, nn.fit(net, x, targets, optimizer=optimizer, epochs=epochs, batch_size=10, rng=rng)


def train_wide(x, labels, epochs, rng, lr=0.2, smoothing=0.1):
    net = nn.MLP([784, 800, 10], activation=relu, output=None, init="he", rng=rng, dtype=np.float32)
    optimizer = optim.SGD(net.parameters(), lr=lr, momentum=0.9, weight_decay=1e-4)

    def cosine_decay(epoch, history):
        optimizer.lr = lr * (1 + math.cos(math.pi * len(history.loss) / epochs)) / 2

    # Targets short of 1 keep the network from growing ever surer of the training images.
    targets = nn.one_hot(labels, 10) * (1 - smoothing) + smoothing / 10
    return net, nn.fit(
        net,
        x,
        targets,
        loss=nn.softmax_cross_entropy,
        optimizer=optimizer,
        epochs=epochs,
        batch_size=128,
        rng=rng,
        on_epoch=cosine_decay,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="the MNIST folder (default: download it)")
    parser.add_argument("--wide", action="store_true", help="train the cross-entropy network")
    parser.add_argument("--holdout", action="store_true", help="score on held-out training images")
    parser.add_argument("--epochs", type=int, help="default: 30, or 20 with --wide")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs is not None and args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        x, labels, x_scored, labels_scored = datasets.mnist(args.data)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise SystemExit(error) from None

    split = len(x) * 5 // 6  # the first 50,000
    if args.holdout:
        x_scored, labels_scored = x[split:], labels[split:]
    if args.holdout or not args.wide:
        x, labels = x[:split], labels[:split]
    train, epochs = (train_wide, 20) if args.wide else (train_classic, 30)
    net, history = train(x, labels, args.epochs or epochs, np.random.default_rng(args.seed))

    print(f"{net} on {len(x):,} images\n{history}")
    accuracy = nn.accuracy(net(x_scored), labels_scored)
    print(f"{'held-out' if args.holdout else 'test'} accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
