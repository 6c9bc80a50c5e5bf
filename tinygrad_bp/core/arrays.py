"""The plain arrays beneath values: converting, checking and owning them."""

from __future__ import annotations

import sys
from numbers import Real
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from .modes import current_mode

# An ndarray, a NumPy scalar, a Python number or a traced array; in a rule, also a Value.
Array: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

NUMBERS = frozenset({float, int, bool, np.float64, np.float32})  # immutable, so never copied

# glibc returns freed memory to the system, and faults it in again at many times the cost of the
# arithmetic, until it has seen a larger block freed. This one is never touched.
np.empty(2**24, np.uint8)


class Traced:
    """Base of the compiler's stand-in for an array."""

    __slots__ = ()
    weak = False  # whether it stands for a Python number, which adopts the other operand's dtype


def is_weak(x: Any) -> bool:
    return type(x) in (float, int) or (isinstance(x, Traced) and x.weak)


def as_array(data: Any, dtype: Any = None, *, copy: bool = False) -> Array:
    """`data` as an array of real numbers, or a NumPy scalar if it has no axes."""
    if type(data) is not np.ndarray:
        if isinstance(data, Traced):
            traced: Any = data
            return traced.astype(traced.dtype if dtype is None else dtype)
        if isinstance(data, np.ndarray) and np.ma.is_masked(data):
            raise TypeError("a masked array would lose its mask; use .filled(...) and np.where")
        if type(data) is int and abs(data) >= 2**63:
            data = float(data)
        data = np.asarray(data)
    if data.dtype.kind not in "fiub":
        data = _real(data)
    if copy or dtype is not None:
        data = data.astype(data.dtype if dtype is None else dtype, copy=copy)
    return data if data.ndim else data[()]


def _real(data: Array) -> Array:
    """An object array of real numbers, as a table of mixed columns gives, in float64."""
    found = {"c": "complex numbers", "U": "text", "S": "text"}.get(data.dtype.kind)
    if data.dtype.kind == "O":
        others = {
            kind for kind in set(map(type, data.flat)) if not issubclass(kind, (Real, np.bool_))
        }
        if not others:
            return data.astype(np.float64)
        first = next(item for item in data.flat if type(item) in others)
        found = f"{first!r:.40} ({type(first).__name__})"
        found += "; join values with np.stack" if hasattr(first, "backward") else ""
    raise TypeError(f"expected real numbers, got {found or f'data of dtype {data.dtype}'}")


def floating(x: Array) -> Array:
    """`x`, with integers and booleans turned into float64."""
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def read_only(x: Array) -> Array:
    """A view of `x` that cannot be written to."""
    if isinstance(x, np.ndarray):
        x = x.view()
        x.flags.writeable = False
    return x


def unbroadcast(gradient: Array, shape: Shape) -> Array:
    """Sum `gradient` over the axes along which an input of `shape` was broadcast."""
    added = gradient.ndim - len(shape)
    if added:
        axes = (0,) if added == 1 else tuple(range(added))
        gradient = (
            np.add.reduce(gradient, axes) if type(gradient) is np.ndarray else gradient.sum(axes)
        )
    if gradient.shape != shape:
        stretched = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
        gradient = gradient.sum(axis=stretched, keepdims=True)
    return gradient


def surely_none(mask: Array) -> bool:
    """Whether `mask` is false everywhere, now and in every run of a compiled program."""
    return not (isinstance(mask, Traced) or (np.count_nonzero(mask) if mask.ndim else mask))


def require(condition: Array, message: str) -> None:
    """Raise ValueError unless `condition` holds. Compiled programs repeat the check."""
    trace = current_mode().trace
    if trace is not None and isinstance(condition, Traced):
        trace.require(condition, message)
    elif not condition:
        raise ValueError(message)


def _references(holder: object, field: str) -> int:
    return sys.getrefcount(getattr(holder, field))


_ONE_REFERENCE = _references(SimpleNamespace(array=np.empty(0)), "array")


def sole_owner(holder: object, field: str) -> bool:
    """Whether `holder.field` is the only way to reach that array's memory.

    Views count, since each holds a reference to the array that owns its memory.
    """
    if _references(holder, field) != _ONE_REFERENCE:
        return False
    array = getattr(holder, field)
    return type(array) is np.ndarray and array.base is None and array.flags.writeable
