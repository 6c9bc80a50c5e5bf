"""`Value`: an array that remembers how it was made.

The graph never changes an array in place and never hands one out. `.data` and `.grad` lend the
caller a private array instead, which is how backward always sees the numbers that forward saw.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .arrays import Array, Shape, Traced, as_array, floating, read_only, sole_owner
from .modes import DEFAULT_MODE, Access, current_mode
from .registry import BUILTIN, NO_GRADIENT, NUMPY, numpy_name
from .sweep import Sweep
from .tree import leaves, tree_map

if TYPE_CHECKING:
    from .op import Op

Axes = int | tuple[int, ...] | None

# A value is always younger than its inputs, so age is a topological order.
next_index = count().__next__
_getitem = np.ndarray.__getitem__
_float64, _FLOATS = np.float64, (float, np.float64)


def _method(function: Callable[..., Any]) -> Callable[..., Value]:
    """The method that ndarray has for this NumPy function."""

    def method(self: Value, *args: Any, **kwargs: Any) -> Value:
        return _dispatch(function, (self, *args), kwargs)  # type: ignore[no-any-return]

    method.__name__, method.__doc__ = function.__name__, f"As `{numpy_name(function)}`."
    return method


class Value:
    """A scalar or tensor whose gradient `backward()` can find.

    `data` is copied. Integers become float64 unless `requires_grad` is off.
    """

    __slots__ = (
        "__dict__", "__weakref__", "_data", "_edges", "_grad", "_index", "_inputs", "_lent",
        "_lent_grad", "_op", "_out", "_params", "_saved", "_tracked", "name",
    )  # fmt: skip
    __pandas_priority__ = 10_000  # `series * value` is ours to answer

    _data: Array
    # The caller's copy of _data, which is the truth while it is out. Or, if it is read-only,
    # the argument of a transform, which is not copied until an op needs all of it.
    _lent: Array
    _grad: Array
    _lent_grad: Array
    _tracked: bool
    _index: int
    name: str | None
    _op: Op | None  # None on a leaf, which has none of the fields below but _edges
    _edges: Sequence[int]  # positions of the inputs that take a gradient
    _inputs: Sequence[Any]
    _saved: Sequence[Array]  # the inputs' arrays as forward saw them
    _out: Array
    _params: Mapping[str, Any]

    def __init__(
        self,
        data: Any,
        *,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        if dtype is None and type(data) in _FLOATS:
            self._data = _float64(data)
        elif dtype is not None and np.dtype(dtype).kind not in ("f" if requires_grad else "fiub"):
            raise TypeError(f"a Value that takes a gradient is real floating point, not {dtype}")
        else:
            array = as_array(_constant(data, "Value(v)"), dtype, copy=True)
            self._data = floating(array) if requires_grad else array
        self._lent = self._grad = self._lent_grad = self._op = None
        self._edges = ()
        self._tracked = bool(requires_grad)
        self._index = next_index()
        self.name = name

    # State. Every read and write goes through _state, so that a trace sees them all.

    def _state(self, access: Access = "data") -> Value:
        trace = current_mode().trace
        return self if trace is None else trace.stand_in(self, access)

    def _read(self) -> Array:
        """The current numbers, in an array that will never change."""
        state = self if current_mode().trace is None else self._state()
        return state._data if state._lent is None else state._settle()

    def _settle(self) -> Array:
        if self._lent is not None:
            if sole_owner(self, "_lent"):
                self._data, self._lent = self._lent, None
            elif (lent := self._lent) is not None:
                self._data = lent.copy()
                self._lent = lent if lent.flags.writeable else None
        return self._data

    def _write(self, array: Array) -> None:
        state = self if current_mode().trace is None else self._state()
        state._data, state._lent = array, None

    def _read_grad(self) -> Array:
        """The gradient, or None if there is none yet. Use it at once: it may be on loan."""
        state = self if current_mode().trace is None else self._state("read grad")
        return state._grad if state._lent_grad is None else state._settle_grad()

    def _settle_grad(self) -> Array:
        lent = self._lent_grad
        # Looking at the zeros of a value without a gradient does not give it one.
        return self._grad if lent is None or (self._grad is None and not lent.any()) else lent

    def _write_grad(self, gradient: Array) -> None:
        state = self if current_mode().trace is None else self._state("write grad")
        state._grad, state._lent_grad = gradient, None

    def _escape(self, how: str) -> None:
        mode = current_mode()
        if mode.in_rule and self._tracked:
            raise TypeError(f"it reads {how}, which cuts the graph")
        if mode.observer is not None:
            mode.observer.escaped(self, how)

    @property
    def data(self) -> NDArray[Any]:
        """The numbers: an array, or a NumPy scalar. Changes do not reach graphs already built."""
        if type(self._data) is _float64 and current_mode() is DEFAULT_MODE:
            return self._data  # type: ignore[return-value]
        self._escape(".data")
        state = self._state()
        if state._lent is not None and not state._lent.flags.writeable:
            state._settle()
        if state._lent is None:
            if not state._data.ndim:
                return state._data  # type: ignore[no-any-return]
            state._lent = _loan(state, "_data")
        return state._lent  # type: ignore[no-any-return]

    @data.setter
    def data(self, data: Any) -> None:
        if type(data) is type(self._data) is _float64 and current_mode().trace is None:
            self._data = data
            return
        state = self._state()
        if data is state._lent and data is not None:  # `v.data -= step` has done its work
            return
        old = state._data
        array = as_array(
            _constant(data, "v.data = w"), old.dtype if old.dtype.kind == "f" else None, copy=True
        )
        if not array.ndim and old.ndim:
            array = np.broadcast_to(array, old.shape)
        elif array.shape != old.shape:
            self._write_grad(None)
        self._write(array)

    @property
    def grad(self) -> NDArray[Any]:
        """The gradient: zero until `backward()` reaches it, None if it takes no gradient."""
        state = self if current_mode().trace is None else self._state("read grad")
        if type(state._grad) is _float64:
            return state._grad  # type: ignore[return-value]
        if state._lent_grad is None:
            if state._grad is not None:
                if not state._grad.ndim:  # as a scalar, since a 0-d array could be written to
                    return as_array(state._grad)  # type: ignore[no-any-return]
                state._lent_grad = _loan(state, "_grad")
            elif self._tracked:
                zeros = np.zeros(self.shape, self.dtype)
                if not zeros.ndim:
                    return zeros[()]
                state._lent_grad = _loan(wrap(zeros), "_data")
        return state._lent_grad  # type: ignore[return-value]

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if type(gradient) in (int, float) and type(self._data) is _float64:
            gradient = _float64(gradient)
        elif gradient is not None:
            gradient = as_array(_constant(gradient, "v.grad = w"), self.dtype, copy=True)
            if gradient.shape != self.shape:
                if gradient.ndim:
                    raise ValueError(
                        f"a gradient of shape {gradient.shape} does not fit {self.shape}"
                    )
                gradient = np.broadcast_to(gradient, self.shape)
        self._write_grad(gradient)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this value. Turn it off to freeze a parameter."""
        return self._tracked

    @requires_grad.setter
    def requires_grad(self, tracked: bool) -> None:
        if self._op is not None and not tracked:
            raise RuntimeError("only a leaf can be frozen; use .detach() on the result of an op")
        if self._state()._data.dtype.kind != "f" and tracked:
            self._write(floating(self._read()))
        self._tracked = bool(tracked)

    def backward(self, gradient: Any = None) -> None:
        """Find the gradient of this value with respect to every value it was made from.

        Leaves add it to their `.grad`; intermediates keep only the latest. A tensor needs
        `gradient`, the gradient of the final cost with respect to it.
        """
        if not self._tracked:
            raise RuntimeError(
                "backward() has nothing to do: this value was made under no_grad(), "
                "or only from values with requires_grad=False"
            )
        out = self._data if self._op is None else self._out
        if gradient is not None:
            seed = as_array(_constant(gradient, "backward(v)"), out.dtype, copy=True)
            if seed.shape != out.shape:
                raise ValueError(f"a gradient of shape {seed.shape} does not fit {out.shape}")
        elif out.size == 1:
            seed = np.ones(out.shape, out.dtype) if out.ndim else out.dtype.type(1)
        else:
            raise ValueError(
                f"backward() on shape {out.shape} needs a gradient; or reduce it first with .sum()"
            )
        sweep = Sweep([self])
        gradients = sweep.run({self: seed})
        trace = current_mode().trace
        for leaf in sweep.leaves:
            found = gradients[leaf]
            data = (leaf if trace is None else leaf._state())._data
            if not type(found) is type(data) is _float64 and found.shape != data.shape:
                raise RuntimeError(f"a value changed shape from {found.shape} after it was used")
            if not leaf._tracked:
                del gradients[leaf]
            elif leaf._grad is leaf._lent_grad is trace is None:
                continue
            elif (earlier := leaf._read_grad()) is not None:
                gradients[leaf] = earlier + found
        if trace is not None:
            gradients = {value._state("write grad"): found for value, found in gradients.items()}
        for value, found in gradients.items():
            value._grad, value._lent_grad = found, None

    # Leaving the graph

    def item(self) -> float:
        """The number in a value of one element."""
        self._escape(".item()")
        return self._read().item()  # type: ignore[no-any-return]

    def tolist(self) -> Any:
        """The numbers as nested lists."""
        self._escape(".tolist()")
        return self._read().tolist()

    def detach(self) -> Value:
        """The same numbers, as a constant."""
        self._escape(".detach()")
        return wrap(self._read())

    def __float__(self) -> float:
        if self._tracked:
            raise TypeError(
                "float(v) and the math module would drop the gradient. To keep it, use NumPy's "
                "functions, such as np.exp(v). For the number alone, write v.item()."
            )
        return float(_constant(self, "float(v)"))

    def __int__(self) -> int:
        return int(_constant(self, "int(v)", "int(v.item())"))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._read(), digits)

    def __bool__(self) -> bool:
        return bool(self._read())

    if not TYPE_CHECKING:  # or type checkers would take `array @ value` for an array

        def __array__(self, dtype=None, copy=None):
            if self._tracked:
                raise TypeError(
                    "making a plain array of a Value would drop the gradient. For the numbers "
                    "alone, write v.data. To keep it, write `array @ v` for array.dot(v), "
                    "np.stack([v, w]) for np.array([v, w]), np.take(array, indices) for array[v], "
                    "df.to_numpy() @ v for df @ v, and v itself for np.asarray(v)."
                )
            return np.array(_constant(self, "np.asarray(v)"), dtype)

    @property
    def _mask(self) -> Any:  # np.ma would take our `_data` for its own, but it asks for this too
        _constant(self, "a masked array")
        return np.False_

    def __reduce__(self) -> tuple[Any, ...]:
        if self._op is not None:
            raise TypeError("a copy of an op's result would lose its graph; copy v.detach()")
        gradient = self._read_grad()
        fields = {"_tracked": self._tracked, "name": self.name}
        fields["_grad"] = None if gradient is None else gradient.copy()
        return wrap, (self._read(),), (self.__dict__ or None, fields)

    def __repr__(self) -> str:
        numbers = np.array2string(
            np.asarray(_shown(self)),
            precision=4,
            threshold=12,
            edgeitems=2,
            separator=", ",
            prefix="Value(",
        )
        details = [f"shape={self.shape}"] if self.size > 12 or not self.size else []
        details += [f"dtype={self.dtype}"] if self.dtype != np.float64 else []
        details += [f"name={self.name!r}"] if self.name else []
        details += [f"op={self._op.name}"] if self._op else []
        details += [] if self._tracked else ["requires_grad=False"]
        return f"Value({', '.join([numbers, *details])})"

    def __format__(self, spec: str) -> str:
        if not spec:
            return repr(self)
        each: Any = {"all": lambda number: format(number, spec)}
        return np.array2string(np.asarray(_shown(self)), separator=", ", formatter=each)

    # NumPy's dispatch

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and ufunc in NUMPY:
            return NUMPY[ufunc](*inputs)
        return _dispatch(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        return _dispatch(function, args, kwargs)

    # Array attributes

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return (self if current_mode().trace is None else self._state())._data.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return (self if current_mode().trace is None else self._state())._data.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._state()._data.size  # type: ignore[no-any-return]

    @property
    def T(self) -> Value:
        """The axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Value:
        """The last two axes swapped."""
        return self.swapaxes(-1, -2)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar Value has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> Value:
        return NUMPY[_getitem](self, key)  # type: ignore[no-any-return]

    def __setitem__(self, key: Any, item: Any) -> None:
        raise TypeError(
            "item assignment cannot be differentiated: build the result with np.where, np.stack "
            "or np.concatenate, or change the numbers alone with v.data[...] = ..."
        )

    # Operators. `v += w` makes a new value, as it does for a Python float.

    def __add__(self, other: Any) -> Value:
        return BUILTIN["add"].between(self, other)

    def __radd__(self, other: Any) -> Value:
        return BUILTIN["add"].between(other, self)

    def __sub__(self, other: Any) -> Value:
        return BUILTIN["subtract"].between(self, other)

    def __rsub__(self, other: Any) -> Value:
        return BUILTIN["subtract"].between(other, self)

    def __isub__(self, other: Any) -> Value:
        # `p -= lr * p.grad` under no_grad() is PyTorch's update. Here it would change nothing.
        if (
            not current_mode().recording
            and not isinstance(other, Value)
            and self._op is None
            and self._read_grad() is not None
        ):
            raise RuntimeError("`p -= step` makes a new value; to update p, write `p.data -= step`")
        return self - other  # type: ignore[no-any-return]

    def __mul__(self, other: Any) -> Value:
        return BUILTIN["multiply"].between(self, other)

    def __rmul__(self, other: Any) -> Value:
        return BUILTIN["multiply"].between(other, self)

    def __truediv__(self, other: Any) -> Value:
        return BUILTIN["divide"].between(self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return BUILTIN["divide"].between(other, self)

    def __pow__(self, other: Any) -> Value:
        if self._op and self._op.squared and type(other) in (int, float) and other == 2:
            # By way of the kink, the Hessian of norm(x) ** 2 would be 0 at 0. Only a transform
            # can ask for it, and there no one reads the .grad of the node that is skipped.
            seen = zip((self, *self._inputs), (self._out, *self._saved), strict=True)
            if current_mode().in_transform and all(plain(x) is array for x, array in seen):
                return self._op.squared(*self._inputs)
        return BUILTIN["power"].between(self, other)

    def __rpow__(self, other: Any) -> Value:
        return BUILTIN["power"].between(other, self)

    def __mod__(self, other: Any) -> Value:
        return BUILTIN["remainder"].between(self, other)

    def __rmod__(self, other: Any) -> Value:
        return BUILTIN["remainder"].between(other, self)

    def __matmul__(self, other: Any) -> Value:
        return BUILTIN["matmul"].between(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return BUILTIN["matmul"].between(other, self)

    def __neg__(self) -> Value:
        return BUILTIN["negative"].apply((self,))

    def __pos__(self) -> Value:
        return BUILTIN["positive"].apply((self,))

    def __abs__(self) -> Value:
        return BUILTIN["absolute"].apply((self,))

    # These carry no gradient, and give plain arrays.

    def __floordiv__(self, other: Any) -> Any:
        return self._read() // plain(other)

    def __lt__(self, other: Any) -> Any:
        return self._read() < plain(other)

    def __le__(self, other: Any) -> Any:
        return self._read() <= plain(other)

    def __gt__(self, other: Any) -> Any:
        return self._read() > plain(other)

    def __ge__(self, other: Any) -> Any:
        return self._read() >= plain(other)

    def __eq__(self, other: object) -> Any:
        return self._read() == plain(other)

    def __ne__(self, other: object) -> Any:
        return self._read() != plain(other)

    def __rfloordiv__(self, other: Any) -> Any:
        return other // self._read()

    __hash__ = object.__hash__

    # Methods, with the signatures of ndarray's

    def exp(self) -> Value:
        """e to the power of each element."""
        return BUILTIN["exp"].apply((self,))

    def log(self) -> Value:
        """The natural logarithm."""
        return BUILTIN["log"].apply((self,))

    def sqrt(self) -> Value:
        """The square root."""
        return BUILTIN["sqrt"].apply((self,))

    def tanh(self) -> Value:
        """The hyperbolic tangent."""
        return BUILTIN["tanh"].apply((self,))

    def sigmoid(self) -> Value:
        """The logistic function."""
        return BUILTIN["sigmoid"].apply((self,))

    def relu(self) -> Value:
        """Each element, or zero if it is negative."""
        return BUILTIN["relu"].apply((self,))

    def softmax(self, axis: Axes = -1) -> Value:
        """Exponentials scaled to sum to one along `axis`."""
        return BUILTIN["softmax"].apply((self,), {"axis": axis})

    def log_softmax(self, axis: Axes = -1) -> Value:
        """The logarithm of `softmax`, without its underflow."""
        return BUILTIN["log_softmax"].apply((self,), {"axis": axis})

    sum, mean, prod = _method(np.sum), _method(np.mean), _method(np.prod)
    max, min, var, std = _method(np.max), _method(np.min), _method(np.var), _method(np.std)
    cumsum, cumprod, clip = _method(np.cumsum), _method(np.cumprod), _method(np.clip)
    dot, trace, diagonal = _method(np.dot), _method(np.trace), _method(np.diagonal)
    take, repeat, squeeze = _method(np.take), _method(np.repeat), _method(np.squeeze)
    swapaxes, ravel, flatten = _method(np.swapaxes), _method(np.ravel), _method(np.ravel)

    # These give plain arrays.
    argmax: Callable[..., Any] = _method(np.argmax)
    argmin: Callable[..., Any] = _method(np.argmin)
    argsort: Callable[..., Any] = _method(np.argsort)
    nonzero: Callable[..., Any] = _method(np.nonzero)
    any: Callable[..., Any] = _method(np.any)
    all: Callable[..., Any] = _method(np.all)
    round: Callable[..., Any] = _method(np.round)

    def reshape(self, *shape: Any, order: str = "C") -> Value:
        """As `np.reshape`; the lengths may be given one by one."""
        return _call(np.reshape, self, shape[0] if len(shape) == 1 else shape, order=order)

    def transpose(self, *axes: Any) -> Value:
        """As `np.transpose`; the axes may be given one by one."""
        return _call(np.transpose, self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Value:
        """The numbers in another dtype. Integers and booleans carry no gradient."""
        return BUILTIN["astype"].apply((self,), {"dtype": np.dtype(dtype)})

    def copy(self) -> Value:
        """A new value with the same numbers, through which the gradient flows."""
        return +self


def wrap(array: Array) -> Value:
    """A constant value around an array that nobody will change: no copy, no checks."""
    value = object.__new__(Value)
    value._data = array
    value._lent = value._grad = value._lent_grad = value._op = value.name = None
    value._edges = ()
    value._tracked = False
    value._index = next_index()
    return value


def plain(item: Any) -> Any:
    """The numbers of a value, for reading only. Anything else is returned as it is."""
    return item._read() if isinstance(item, Value) else item


def is_tracked(item: Any) -> bool:
    return isinstance(item, Value) and item._tracked


def commit(changes: Iterable[tuple[Value, Array]]) -> None:
    """Give values new numbers: all of them, even if Ctrl-C comes half way through."""
    changes = list(changes)
    try:
        for value, array in changes:
            value._write(array)
    except BaseException:
        for value, array in changes:
            value._write(array)
        raise


def _loan(value: Value, field: str) -> Array:
    array = getattr(value, field) if sole_owner(value, field) else getattr(value, field).copy()
    trace = current_mode().trace
    return array if trace is None else trace.traced(array)


def _shown(value: Value) -> Array:
    array = value._read()
    return array.concrete if isinstance(array, Traced) else array  # type: ignore[attr-defined]


def _constant(item: Any, action: str, instead: str = "v.data or v.detach()") -> Any:
    if not isinstance(item, Value):
        return item
    if item._tracked:
        raise TypeError(f"{action} would drop the gradient. Write {instead} for the numbers alone.")
    item._escape("an array")
    return item._read()


def _numbers(item: Any) -> Any:
    return read_only(item._read()) if isinstance(item, Value) else item


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Value:
    return NUMPY[function](*args, **kwargs)  # type: ignore[no-any-return]


def _dispatch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if function in NUMPY and "out" not in kwargs and type(function) is not np.ufunc:
        return NUMPY[function](*args, **kwargs)
    ufunc = getattr(function, "__self__", function)  # np.add.reduce belongs to np.add
    if kwargs.pop("out", None) is not None or function.__name__ == "at":
        raise TypeError(
            f"{numpy_name(ufunc)} cannot write a Value into an array (out=, or `array += v`): "
            "use its result, as in `a = a + v`"
        )
    if function in NUMPY and not (kwargs and isinstance(function, np.ufunc)):
        return NUMPY[function](*args, **kwargs)
    if function in NO_GRADIENT or not any(map(is_tracked, leaves((args, kwargs)))):
        args = [tree_map(_numbers, arg) for arg in args]
        return function(*args, **(kwargs and tree_map(_numbers, kwargs)))
    name = numpy_name(ufunc) + ("" if ufunc is function else f".{function.__name__}")
    if function in NUMPY:
        raise TypeError(f"{name} does not take {', '.join(kwargs)}= on a Value")
    raise TypeError(
        f"{name} has no gradient rule. Add one with @op(rule, numpy={name}), "
        "or pass v.data if no gradient should flow."
    )
