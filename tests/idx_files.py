"""Write small IDX files, for the tests that stand in for MNIST."""

import gzip
import struct

import numpy as np

NAMES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]


def idx_bytes(array, code=0x08):
    header = bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_digits(folder, *, train=120, test=40, zipped=True, spell=str):
    """Four files of noisy images, each with a bright row at its label. Returns their arrays."""
    rng, arrays = np.random.default_rng(0), []
    for count in (train, test):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = rng.integers(0, 20, (count, 28, 28), dtype=np.uint8)
        images[np.arange(count), labels] = 255
        arrays += [images, labels]
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(NAMES, arrays, strict=True):
        content = gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array)
        (folder / (spell(name) + ".gz" * zipped)).write_bytes(content)
    return arrays
