"""The networks that every library trains, with their data and their first weights."""

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Network:
    sizes: tuple
    batch: int
    dtype: str = "float32"
    activation: str = "sigmoid"  # or "tanh", "relu", or "softsign", which users must define
    cost: str = "quadratic"  # on a sigmoid output; or "softmax", on logits
    optimizer: str = "sgd"  # or "momentum" or "adam"
    lr: float = 0.05
    bias: bool = True
    full_batch: bool = False
    source: str = "random"  # or "3-4-1" or "mnist"

    @property
    def flops(self):
        """The operations in the matrix products of one step."""
        weights = [inputs * outputs for inputs, outputs in pairwise(self.sizes)]
        return 2 * self.batch * (3 * sum(weights) - weights[0])

    @property
    def steps(self):
        """The length of a round, the unit of timing: one epoch, or many of a full batch."""
        return min(max(2 * 10**9 // self.flops, 8), 500)

    def data(self):
        """Inputs, and their classes as one-hot rows. A single output has a 0 or a 1."""
        if self.source == "3-4-1":
            x = np.array([[0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 0], [1, 0, 1]], self.dtype)
            return x, np.array([[0], [1], [0], [1], [1]], self.dtype)
        if self.source == "mnist":
            x, labels = mnist("train", 50_000)
        else:
            rng = np.random.default_rng(1)
            rows = self.batch * (1 if self.full_batch else self.steps)
            x = rng.random((rows, self.sizes[0]), self.dtype) - 0.5
            labels = rng.integers(max(self.sizes[-1], 2), size=rows)
        return x, (labels[:, None] == np.arange(self.sizes[-1])).astype(self.dtype)

    def weights(self):
        """Each layer's weights, followed by its bias if it has one."""
        rng, found = np.random.default_rng(0), []
        for shape in pairwise(self.sizes):
            uniform = rng.random(shape)
            glorot = (2 * uniform - 1) * (6 / sum(shape)) ** 0.5
            found.append(uniform if self.source == "3-4-1" else glorot)
            found += [np.zeros(shape[1])] if self.bias else []
        return [array.astype(self.dtype) for array in found]

    def layers(self, weights):
        """A flat list of weights as (weights, bias or None) for each layer."""
        if self.bias:
            return list(zip(weights[::2], weights[1::2], strict=True))
        return [(matrix, None) for matrix in weights]

    def __str__(self):
        return f"{'-'.join(map(str, self.sizes))}, batch {self.batch}, {self.dtype}"


@dataclass
class Learner:
    """One library's way to train a network."""

    weights: Callable  # () -> NumPy arrays, once all steps have finished
    step: Callable | None = None  # (x, y)
    train: Callable | None = None  # (x, y, rng, rounds), if it has better than a loop of steps
    tensor: Callable = np.asarray  # how it holds data
    wait: Callable = lambda: None  # until all steps have finished


def mnist(part, rows):
    """Every library reads the files this way, so that none has to import another."""

    def read(name, header):
        path = Path(os.environ["TINYGRAD_BP_MNIST"], f"{part}-{name}-ubyte.gz")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 784)[:rows]
    return np.divide(images, 255, dtype=np.float32), read("labels-idx1", 8)[:rows]


TINY, SMALL = Network((3, 4, 1), 5, "float64"), Network((784, 30, 10), 10)
MAIN = {
    "tiny": TINY,
    "small": SMALL,
    "medium": Network((784, 128, 10), 64),
    "large": Network((784, 512, 512, 10), 256),
}
OTHER_SHAPES = {
    "tiny-full-batch": replace(TINY, full_batch=True),
    "tiny-deep": Network((3, 5, 7, 5, 3, 2), 7, "float64"),
    "odd": Network((61, 37, 13), 19),
    "small-odd": Network((777, 29, 11), 9),
    "five-layers": Network((100, 50, 40, 30, 20, 10), 16),
}
VARIATIONS = {
    "float64": replace(SMALL, dtype="float64"),
    "tanh": replace(SMALL, activation="tanh"),
    "relu": replace(SMALL, activation="relu"),
    "softmax": replace(SMALL, cost="softmax"),
    "momentum": replace(SMALL, optimizer="momentum", lr=0.01),
    "adam": replace(SMALL, optimizer="adam", lr=0.001),
    "user-op": replace(SMALL, activation="softsign"),
}
# With their lengths in rounds. A rate of 0.5 on the mean of five costs is 0.1 on their sum.
WHOLE_RUNS = {
    "3-4-1": (replace(TINY, lr=0.5, bias=False, full_batch=True, source="3-4-1"), 100),
    "nielsen": (replace(SMALL, lr=3.0, source="mnist"), 30),
}
