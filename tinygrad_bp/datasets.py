"""MNIST, and the IDX files that it comes in."""

from __future__ import annotations

import gzip
import math
import os
import struct
import sys
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .extras import import_extra

__all__ = ["mnist", "read_idx"]

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
# Of the gzipped downloads. A user's own folder may hold other data, and is not held to them.
SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_SUBFOLDERS = ("", "raw", "MNIST/raw", "FashionMNIST/raw")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 1 << 20
_BEST_GZIP_RATIO = 1032


def mnist(
    root: str | os.PathLike[str] | None = None,
) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
    """Training images, their labels, test images and theirs. Images are float32 rows in [0, 1].

    `root` is a folder that holds the four files of MNIST or Fashion-MNIST, gzipped or not, or
    torchvision's root folder. Without it, MNIST is downloaded once into the user's cache, or into
    the folder that the environment variable TINYGRAD_BP_CACHE names.
    """
    paths = _download() if root is None else _locate(Path(root).expanduser())
    x, labels = _samples(*paths[:2])
    x_test, labels_test = _samples(*paths[2:])
    if x.shape[1] != x_test.shape[1]:
        raise ValueError(f"the images in {paths[0]} and {paths[2]} differ in size")
    return x, labels, x_test, labels_test


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in an IDX file, gzipped or not. A damaged file is a ValueError."""
    with open(path, "rb") as file:
        # By content, since browsers unzip a download and leave its name as it was.
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        room = os.path.getsize(path) * (_BEST_GZIP_RATIO if zipped else 1)
        try:
            return _parse_idx(gzip.GzipFile(fileobj=file) if zipped else file, room)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"cannot read {os.fspath(path)}: {error}") from error


def _parse_idx(file: BufferedIOBase, room: int) -> NDArray[Any]:
    magic = _read_exactly(file, 4)
    if magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
        is_page = (magic + file.read(64)).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
        raise ValueError("it is an HTML or XML page, not data" if is_page else "not an IDX file")
    dtype, ndim = np.dtype(_IDX_TYPES[magic[2]]), magic[3]
    shape = struct.unpack(f">{ndim}I", _read_exactly(file, 4 * ndim))
    size = math.prod(shape) * dtype.itemsize
    if size > room:
        raise ValueError(f"it is truncated, or its header claims too much: shape {shape}")
    body = _read_exactly(file, size)
    if file.read(1):  # reading to the end also makes gzip verify its checksum
        raise ValueError(f"it holds more than the shape {shape} in its header")
    return np.frombuffer(body, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read_exactly(file: BufferedIOBase, size: int) -> bytearray:
    """Read in chunks, so that memory follows what the file holds and not what it claims."""
    found = bytearray()
    while len(found) < size:
        chunk = file.read(min(size - len(found), _CHUNK_BYTES))
        if not chunk:
            raise ValueError(f"it is truncated: {size:,} bytes were due, and {len(found):,} came")
        found += chunk
    return found


def _samples(images_path: Path, labels_path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    images, labels = read_idx(images_path), read_idx(labels_path)
    for path, array, ndim in ((images_path, images, 3), (labels_path, labels, 1)):
        if array.ndim != ndim or array.dtype != np.uint8:
            raise ValueError(
                f"{path} should hold bytes in {ndim} axes, not {array.dtype} of shape {array.shape}"
            )
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels"
        )
    rows = images.reshape(len(images), math.prod(images.shape[1:]))
    return np.divide(rows, 255, dtype=np.float32), labels.astype(np.int64)


def _locate(root: Path) -> list[Path]:
    """The four files, all from one folder, so that two data sets are never mixed."""
    folders = [{name: _find(root / sub, name) for name in SHA256} for sub in _SUBFOLDERS]
    fullest = max(folders, key=lambda found: sum(map(bool, found.values())))
    if missing := [name for name, path in fullest.items() if path is None]:
        raise FileNotFoundError(
            f"{root} lacks {', '.join(missing)} (gzipped or not). They are at {MIRRORS[0]}, "
            "and datasets.mnist() without a folder downloads them."
        )
    return [path for path in fullest.values() if path]


def _find(folder: Path, name: str) -> Path | None:
    spellings = (name, name.replace("-idx", ".idx"))
    paths = [folder / (stem + suffix) for stem in spellings for suffix in ("", ".gz")]
    return next(filter(Path.is_file, paths), None)


def _download() -> list[Path]:
    pooch = import_extra("pooch", "data")
    cache = Path(os.environ.get("TINYGRAD_BP_CACHE") or pooch.os_cache("tinygrad_bp")).expanduser()
    return [_fetch(pooch, f"{name}.gz", digest, cache / "mnist") for name, digest in SHA256.items()]


def _fetch(pooch: Any, name: str, digest: str, folder: Path) -> Path:
    failures = []
    for mirror in MIRRORS:
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=15)
        try:
            return Path(pooch.retrieve(mirror + name, digest, name, folder, downloader=downloader))
        except (OSError, ValueError) as error:  # a wrong checksum is a ValueError
            failures.append(f"\n  {mirror}{name}: {error}")
    raise RuntimeError(
        f"could not download {name}. Get {', '.join(f'{each}.gz' for each in SHA256)} from "
        f"{MIRRORS[0]} and put them in {folder}, or pass their folder as datasets.mnist(root)."
        + "".join(failures)
    )
