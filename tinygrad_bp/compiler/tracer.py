"""The array that a function sees while it is traced: it computes as usual, and records."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.arrays import Array, Shape, Traced, read_only
from ..core.registry import NUMPY, numpy_name
from ..core.tree import leaves, rebuild, tree_map
from ..core.value import Value
from .graph import Call, Node, Slot, TraceError, results_of
from .lowering import COMPOSED, LOWERINGS, ufunc_call, updated, written

if TYPE_CHECKING:
    from .trace import Trace

_DESCRIBING = frozenset({np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj})
_FILLING = frozenset({np.zeros_like, np.ones_like, np.empty_like, np.full_like})
_WRITING = frozenset({np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis})
_SELECTING = frozenset({
    np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.extract, np.compress, np.trim_zeros,
    np.setdiff1d, np.intersect1d, np.union1d, np.setxor1d, np.unique_all, np.unique_counts,
    np.unique_inverse, np.unique_values,
})  # fmt: skip
_SIZED_BY_DATA = frozenset({np.repeat, np.bincount, np.delete, np.insert, np.roots})
_TAKING_LISTS = (np.concatenate, np.stack, operator.getitem, updated, written)
_METHODS = frozenset({
    "all", "any", "argmax", "argmin", "argsort", "clip", "cumprod", "cumsum", "diagonal", "dot",
    "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum",
    "swapaxes", "take", "trace", "var",
})  # fmt: skip


class ShapeError(TraceError):
    """The shape of a result depends on the data."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"jit needs fixed shapes, but the shape from {cause} depends on the data. Keep every "
            "element and mask with np.where, as in np.where(x > 0, x, 0).sum(), or drop jit"
        )


def _binary(ufunc: np.ufunc, function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """An operator, its reflection and its in-place form."""

    def apply(self: Tracer, *args: Any) -> Any:
        if any(isinstance(arg, Value) for arg in args):
            return NotImplemented
        return record(self.trace, function, args, {}, partial(ufunc_call, ufunc))

    def in_place(self: Tracer, other: Any) -> Any:
        if not isinstance(self.concrete, np.ndarray) or isinstance(other, Value):
            return NotImplemented
        return self.assign(apply(self, self, other))

    return lambda x, y: apply(x, x, y), lambda y, x: apply(y, x, y), in_place


def _unary(ufunc: np.ufunc, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: record(x.trace, function, (x,), {}, partial(ufunc_call, ufunc))


class Tracer(Traced):
    """A box with a node and its real numbers. Writing in place puts new ones in the box."""

    __slots__ = ("_node", "_owner", "_version", "_write_back", "concrete", "flags", "trace")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, node: Node, concrete: Array) -> None:
        self.trace, self._node, self.concrete = trace, node, concrete
        self.flags = SimpleNamespace(writeable=True)
        self._owner: Tracer | None = None  # of the memory, if this is a view
        self._version = 0
        self._write_back: Callable[[Tracer], Any] | None = None

    @property
    def node(self) -> Node:
        if not self.trace.open:
            raise TraceError(
                "this array was made inside a jit function and kept by a side effect, which "
                "compiled calls do not repeat; return it from the function instead"
            )
        if self._owner is not None and self._owner._version != self._version:
            raise self.trace.refuse("uses a view of an array that it has since changed in place")
        return self._node

    def assign(self, new: Any) -> Tracer:
        """Replace the numbers, as `self[...] = new` does."""
        if not self.flags.writeable:
            raise ValueError("assignment destination is read-only")
        if new.shape != self.shape or not np.can_cast(new.dtype, self.dtype, "same_kind"):
            raise ValueError(f"cannot write {new.dtype}{new.shape} into {self.dtype}{self.shape}")
        new = new.astype(self.dtype)
        if self._write_back is not None:
            self._write_back(new)
        elif self._owner is not None:
            raise self.trace.refuse("writes into this kind of view", "Assign to a slice")
        self._node, self.concrete = new.node, np.asarray(new.concrete)
        self._version = self._version + 1 if self._owner is None else self._owner._version
        return self

    def _writes_by(self, write_back: Callable[[Tracer], Any]) -> Tracer:
        if self._owner is not None:
            self._write_back = write_back
        return self

    # What the numbers do not affect

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that isinstance takes the branch that it takes without jit
        kind = type(self.concrete)
        return kind if issubclass(kind, np.ndarray | float | np.floating) else Tracer

    @property
    def weak(self) -> bool:  # type: ignore[override]
        return type(self.concrete) in (float, int, bool)

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: self._node.size)
    itemsize = property(lambda self: self.dtype.itemsize)

    def __len__(self) -> int:
        return len(self.concrete)

    def __iter__(self) -> Iterator[Tracer]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.concrete) if self.trace.open else "<array left over from a jit trace>"

    def __format__(self, spec: str) -> str:
        return format(self.concrete, spec) if self.trace.open else repr(self)

    # Leaving the trace

    def _known(self, action: str, instead: str) -> Array:
        if not self.node.constant:
            raise self.trace.refuse(action, instead)
        return read_only(self.concrete)

    def __bool__(self) -> bool:
        instead = "Choose with np.where, np.maximum or np.clip, or pass the choice as a bool or int"
        return bool(self._known("branches on a value (if, while, and, or, max)", instead))

    def __float__(self) -> float:
        instead = "Use NumPy's functions in place of math's, and .item() in place of float()"
        return float(self._known("turns a traced number into a Python float", instead))

    def __int__(self) -> int:
        return int(self._known("turns a traced number into a Python int", "Use .astype(int)"))

    def __index__(self) -> int:
        instead = "Pass sizes as ints, and index a plain array with np.take(array, i, axis=0)"
        return operator.index(self._known("uses a traced array as an index or a size", instead))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        instead = (
            "Leave out np.asarray, build with np.stack, index a plain array with "
            "np.take(array, i, axis=0), and wrap foreign code in an op"
        )
        array = self._known("turns a traced array into a plain one", instead)
        return np.array(array, dtype, copy=copy)

    def tolist(self) -> Any:
        return [row.tolist() for row in self] if self.shape else self.item()

    def __round__(self, digits: int | None = None) -> Any:
        return record(self.trace, round, (self, digits), {})

    # Methods

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(self.concrete, name):
            raise AttributeError(f"{type(self.concrete).__name__!r} has no attribute {name!r}")
        raise self.trace.refuse(f"uses .{name} of an array", "Use a NumPy function instead")

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        if not copy and self.dtype == dtype and not self.weak:
            return self
        concrete = np.asarray(self.concrete).astype(dtype, copy=False)
        return Tracer(self.trace, self.trace.graph.cast(self.node, concrete.dtype), concrete[()])

    def copy(self, order: str = "C") -> Tracer:
        return Tracer(self.trace, self.node, self.concrete)

    def item(self) -> Tracer:
        return Tracer(self.trace, self.reshape(()).node, np.asarray(self.concrete).item())

    def view(self) -> Tracer:
        return self.reshape(self.shape)

    def flatten(self, order: str = "C") -> Tracer:
        return self.reshape(self.size, order=order).copy()

    def fill(self, number: Any) -> None:
        self[...] = number

    def reshape(self, *shape: Any, order: str = "C") -> Tracer:
        new: Tracer = np.reshape(self, shape[0] if len(shape) == 1 else shape, order)  # type: ignore[call-overload]
        return new._writes_by(lambda x: self.assign(x.reshape(self.shape, order=order)))

    def transpose(self, *axes: Any) -> Tracer:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)  # type: ignore[return-value]

    T = property(lambda self: self.transpose()._writes_by(lambda x: self.assign(x.T)))
    real, imag = property(np.real), property(np.imag)
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def __getitem__(self, index: Any) -> Tracer:
        for part in index if isinstance(index, tuple) else (index,):
            if isinstance(part, Tracer) and part.dtype == bool and not part.node.constant:
                raise self.trace.failed(ShapeError("indexing with a mask"))
        part = record(self.trace, operator.getitem, (self, index), {})
        return part._writes_by(partial(self.__setitem__, index))  # type: ignore[no-any-return]

    def __setitem__(self, index: Any, part: Any) -> None:
        self.assign(record(self.trace, updated, (self, index, part), {}))

    # NumPy's dispatch

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, Value) for arg in args):
            return NotImplemented
        if method == "at":
            return self._write(ufunc.at, args, kwargs)
        if method != "__call__":
            return record(self.trace, getattr(ufunc, method), args, kwargs)
        return record(self.trace, ufunc, args, kwargs, partial(ufunc_call, ufunc))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Value) for kind in types):
            return NotImplemented
        if function in _DESCRIBING:
            return function(*concretes(args), **concretes(kwargs))
        if function in _FILLING:
            return self._like(function, *args, **kwargs)
        if function in (np.ravel, np.reshape) and any(
            isinstance(order, str) and order.upper() in "AK" for order in (*args, *kwargs.values())
        ):
            raise self.trace.refuse("reads an array in its order in memory", 'Use "C" or "F"')
        if function in _WRITING:
            return self._write(function, args, kwargs)
        if function in _SELECTING or (function is np.where and len(args) == 1):
            raise self.trace.failed(ShapeError(numpy_name(function)))
        return record(self.trace, function, args, kwargs)

    def _like(self, function: Any, like: Any, *args: Any, **kwargs: Any) -> Array:
        if function is np.full_like:  # its filling may be traced
            fill = args[0] if args else kwargs.pop("fill_value")
            made = self._like(np.zeros_like, like, *args[1:], **kwargs)
            made[...] = fill
            return made
        make = np.zeros_like if function is np.empty_like else function
        return self.trace.traced(make(like.concrete, *concretes(args), **concretes(kwargs)))

    def _write(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> None:
        target = _writable(self.trace, args[0])
        target.assign(record(self.trace, written, (function, *args), kwargs))

    __add__, __radd__, __iadd__ = _binary(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _binary(np.multiply, operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _binary(np.remainder, operator.mod)
    __pow__, __rpow__, __ipow__ = _binary(np.power, operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul, operator.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor, operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift, operator.rshift)
    __lt__, __gt__, _ = _binary(np.less, operator.lt)
    __le__, __ge__, _ = _binary(np.less_equal, operator.le)
    __eq__ = _binary(np.equal, operator.eq)[0]
    __ne__ = _binary(np.not_equal, operator.ne)[0]
    __neg__ = _unary(np.negative, operator.neg)
    __pos__ = _unary(np.positive, operator.pos)
    __abs__ = _unary(np.absolute, operator.abs)
    __invert__ = _unary(np.invert, operator.invert)


def concretes(tree: Any) -> Any:
    """`tree` with real numbers for its tracers, and no array that could be written to."""
    return tree_map(lambda x: read_only(x.concrete if type(x) is Tracer else x), tree)


def _writable(trace: Trace, target: Any) -> Tracer:
    if type(target) is not Tracer:
        raise trace.refuse(
            "writes traced numbers into a plain array",
            "Keep state in a Value, start from np.zeros_like(x), or write a = a + b",
        )
    return target


def record(
    trace: Trace,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    lower: Callable[..., Node | None] | None = None,
) -> Any:
    """Call a NumPy function on the real numbers, and add the call to the trace."""
    kwargs = dict(kwargs)
    out = kwargs.pop("out", None)
    if out is not None:
        target = _writable(trace, out[0] if isinstance(out, tuple) else out)
        mask = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
        new = record(trace, function, args, kwargs, lower)
        new = np.broadcast_to(new, target.shape)
        return target.assign(new if mask is True else np.where(mask, new, target))

    tracers = [x for x in leaves((args, kwargs)) if type(x) is Tracer]
    result = function(*concretes(args), **concretes(kwargs))
    lower = lower or LOWERINGS.get(function)
    node = None
    if isinstance(result, np.ndarray | np.generic | float | int):
        array = np.asarray(result)
        if all(x.node.constant for x in tracers):
            node = trace.graph.const(array)
        elif lower is not None and (
            function in _TAKING_LISTS or not any(map(_hides_tracer, (*args, *kwargs.values())))
        ):
            node = lower(trace.graph, array, *args, **kwargs)
        elif function in COMPOSED:
            with suppress(TypeError, ValueError):  # a form that the op does not take
                found = NUMPY[function](*args, **kwargs).node
                node = found if (found.shape, found.dtype) == (array.shape, array.dtype) else None
    boxed = (
        call(trace, function, args, kwargs, result) if node is None else Tracer(trace, node, result)
    )
    for box in results_of(boxed):
        if type(box.concrete) is np.ndarray and box.concrete.base is not None:
            for source in tracers:
                if np.may_share_memory(box.concrete, source.concrete):
                    box._owner = source if source._owner is None else source._owner
                    box._version, box.flags.writeable = source._version, source.flags.writeable
                    break
    return boxed


def _hides_tracer(arg: Any) -> bool:
    return isinstance(arg, list | tuple) and any(type(x) is Tracer for x in leaves(arg))


def call(
    trace: Trace,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
    foreign: str = "",
) -> Any:
    """Record a call as it stands, given its real `result`."""
    graph = trace.graph
    operands: list[Node] = []

    def slot(x: Any) -> Any:
        if not isinstance(x, Tracer | np.ndarray):
            return x
        operands.append(x.node if type(x) is Tracer else graph.const(x))
        return Slot(len(operands) - 1, type(x) is Tracer and x.weak)

    arguments = tree_map(slot, (list(args), dict(kwargs)))
    key = (getattr(function, "__code__", function), _frozen(arguments))
    if not foreign and any(isinstance(x, FunctionType) for x in leaves(arguments)):
        raise trace.refuse(f"hands a function to {numpy_name(function)}", "Wrap that call in an op")
    masked = function is operator.getitem and any(x.dtype == bool for x in operands[1:])
    made = Call(
        function, arguments, key, foreign, bool(foreign) or masked or function in _SIZED_BY_DATA
    )
    parts = results_of(result)
    arrays = [np.asarray(0 if part is None else part) for part in parts]
    if result is None or any(array.dtype.kind not in "fiubc" for array in arrays):
        raise trace.refuse(f"calls {foreign or numpy_name(function)}, which returns no numbers")
    if not isinstance(result, list | tuple):
        return Tracer(
            trace, graph.add("call", operands, made, arrays[0].shape, arrays[0].dtype), result
        )
    whole = graph.add("call", operands, made, (), np.dtype(object))
    return rebuild(
        result,
        (
            part
            if part is None
            else Tracer(trace, graph.add("item", (whole,), at, x.shape, x.dtype), part)
            for at, (part, x) in enumerate(zip(parts, arrays, strict=True))
        ),
    )


def _frozen(item: Any) -> Hashable:
    if isinstance(item, list | tuple | dict):
        return type(item), *map(_frozen, item.items() if isinstance(item, dict) else item)
    if isinstance(item, slice | float | np.generic):
        return repr(item)
    return (type(item), getattr(item, "__code__", item)) if isinstance(item, Hashable) else id(item)
