"""NumPy functions that are constant almost everywhere, and so carry no gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.registry import NO_GRADIENT, implements
from ..core.value import Value, plain

NO_GRADIENT.update([
    np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal,
    np.logical_and, np.logical_or, np.logical_xor, np.logical_not, np.any, np.all,
    np.isfinite, np.isinf, np.isnan, np.isposinf, np.isneginf, np.signbit,
    np.isclose, np.allclose, np.array_equal, np.array_equiv, np.iscomplexobj, np.isrealobj,
    np.sign, np.floor, np.ceil, np.trunc, np.rint, np.round, np.around, np.fix, np.floor_divide,
    np.argmax, np.argmin, np.argsort, np.argpartition, np.argwhere, np.nonzero, np.flatnonzero,
    np.count_nonzero, np.searchsorted, np.digitize, np.array2string, np.array_str,
    np.shape, np.ndim, np.size, np.result_type, np.zeros_like, np.ones_like, np.empty_like,
])  # fmt: skip


@implements(np.full_like)
def _full_like(a: Array, fill_value: Array, *args: Any, **kwargs: Any) -> Array:
    if not isinstance(fill_value, Value):
        return np.full_like(plain(a), fill_value, *args, **kwargs)
    like = np.empty_like(plain(a), *args, **kwargs)
    return np.broadcast_to(fill_value.astype(like.dtype), like.shape)  # type: ignore[call-overload]
