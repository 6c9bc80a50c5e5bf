"""Checking the data that `fit` is given, without copying it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.value import plain

_BLOCK = 2**20  # elements checked at a time


def checked_samples(x: Any, y: Any, dtype: np.dtype[Any], role: str = "") -> tuple[Array, Array]:
    """`x` and `y` as arrays with a row for each sample, all finite in `dtype`."""
    x, y = _checked(x, f"{role}x", dtype), _checked(y, f"{role}y", dtype)
    if len(x) != len(y):
        raise ValueError(
            f"{role}x has {len(x)} samples but {role}y has {len(y)}: their lengths must match"
        )
    return x, y


def cast(batch: Array, dtype: np.dtype[Any]) -> Array:
    """Floats in the model's dtype. Integers may be labels or indices, so layers cast those."""
    return batch.astype(dtype) if batch.dtype != dtype and batch.dtype.kind == "f" else batch


def _checked(data: Any, name: str, dtype: np.dtype[Any]) -> Array:
    try:
        array = as_array(plain(data))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    if not array.ndim or not array.size:
        problem = "is empty" if array.ndim else "is a single number"
        raise ValueError(f"{name} {problem} (shape {array.shape}); it needs a row for each sample")
    if array.dtype.kind == "f":
        with np.errstate(all="ignore"):
            _require_finite(array, name, dtype)
    return array


def _require_finite(array: Array, name: str, dtype: np.dtype[Any]) -> None:
    rows = max(_BLOCK * len(array) // array.size, 1)
    for start in range(0, len(array), rows):
        block = array[start : start + rows]
        finite = np.isfinite(block.astype(dtype, copy=False))
        if not finite.all():
            place = tuple(np.argwhere(~finite)[0])
            number = block[place]
            found = "NaN" if np.isnan(number) else f"{number}, which is not finite in {dtype},"
            raise ValueError(f"{name} holds {found} in row {start + place[0]}")
