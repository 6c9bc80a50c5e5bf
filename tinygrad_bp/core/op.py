"""`op`: a NumPy function together with its derivative rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np

from .arrays import (
    NUMBERS,
    Array,
    Shape,
    Traced,
    as_array,
    floating,
    is_weak,
    read_only,
    unbroadcast,
)
from .modes import current_mode, using
from .pickling import PickledByName
from .registry import BUILTIN, NUMPY
from .sweep import TWO_SCALARS
from .tree import tree_map
from .value import Value, is_tracked, next_index, plain, wrap

Rule = Callable[..., Any]
Params = Mapping[str, Any]
NO_PARAMS: Params = {}

_FIXED = frozenset({*NUMBERS, str, type(None)})
_new, _float64 = object.__new__, np.float64


class RuleError(ValueError):
    """A derivative rule gave something unusable, or cannot be differentiated itself."""

    def __init__(self, message: str, op: Op | None = None, position: int = 0) -> None:
        super().__init__(message)
        self.op, self.position = op, position


class Op(PickledByName):
    """A differentiable function, made by `op`. Values in give a value out; arrays, an array."""

    def __init__(
        self,
        forward: Callable[..., Any],
        rules: Sequence[Rule | None],
        name: str,
        *,
        broadcasts: bool = False,
        variadic: bool = False,
    ) -> None:
        self.forward, self.rules, self.name = forward, tuple(rules), name
        self.broadcasts, self.variadic = broadcasts, variadic
        self.__name__, self.__doc__ = name, getattr(forward, "__doc__", None)
        self.skips_inputs = None in self.rules
        # Built-in ops are known not to write to their arguments, so they get them unguarded.
        self.builtin = False
        # What masking.py knows of some built-in ops.
        self.elementwise = False
        self.selects: Callable[[Array, int], Array] | None = None
        self.overflows: int | None = None
        self.masks = False
        # For an op that reads part of its first input: `pull_reads(total, [(node, g), ...])` is
        # `total` (or None) plus the gradients of all these reads, at the cost of their parts.
        self.pull_reads: Callable[..., Array] | None = None
        # For an op with a kink that squaring removes: its square, as a function of its inputs.
        self.squared: Callable[..., Value] | None = None
        self.defaults: Params = NO_PARAMS  # of the forward function, for rules that have none

    @overload
    def __call__(self, first: Value, /, *inputs: Any, **params: Any) -> Value: ...
    @overload
    def __call__(self, /, *inputs: Any, **params: Any) -> Any: ...
    def __call__(self, /, *inputs: Any, **params: Any) -> Any:
        if len(inputs) != len(self.rules) and not self.variadic:
            raise TypeError(
                f"{self.name} takes {len(self.rules)} input(s), one for each rule, but got "
                f"{len(inputs)}; fixed parameters go by keyword"
            )
        if self.defaults:
            params = {**self.defaults, **params}
        for key, item in params.items():
            if type(item) not in _FIXED and not (self.builtin and type(item) is tuple):
                params[key] = tree_map(self._own_param, item)
        for item in inputs:
            if isinstance(item, Value):
                return self.apply(inputs, params)
        numbers_only = all(map(is_weak, inputs))
        arrays = [x if is_weak(x) and not numbers_only else as_array(x) for x in inputs]
        return self._forward(arrays if self.builtin else self._typed(arrays), params)

    def apply(self, inputs: Sequence[Any], params: Params = NO_PARAMS) -> Value:
        """Run the op on inputs of which some are values, and record it in the graph."""
        mode = current_mode()
        trace = mode.trace
        arrays: list[Array] = []
        edges, borrowed = [], False
        for item in inputs:
            if isinstance(item, Value):
                if item._tracked:
                    edges.append(len(arrays))
                if item._lent is trace is None:
                    arrays.append(item._data)
                elif self.pull_reads and trace is None and _read_in_place(item, inputs):
                    arrays.append(item._lent)
                    borrowed = True
                else:
                    arrays.append(item._read())
            elif type(item) in NUMBERS or (trace is not None and is_weak(item)):
                arrays.append(item)
            else:  # the caller may change it later, so the graph keeps a copy
                arrays.append(as_array(item, copy=mode.recording or not self.builtin))
                borrowed = borrowed or not mode.recording
        if trace is None and self.builtin:
            out = self.forward(*arrays, **params) if params else self.forward(*arrays)
        else:
            arrays = arrays if self.builtin else self._typed(arrays)
            out = self._forward(arrays, params)
        if type(out) is not _float64:
            if type(out) is np.ndarray:
                if not out.ndim:
                    out = out[()]
                elif borrowed and out.base is not None:
                    out = out.copy()
            if out.dtype.kind != "f":
                edges = []
        if self.skips_inputs:
            edges = [position for position in edges if self.rules[position] is not None]

        value = _new(Value)
        value._data = out
        value._lent = value._grad = value._lent_grad = value.name = None
        value._index = next_index()
        if edges and mode.recording:
            value._tracked, value._op, value._edges = True, self, edges
            value._inputs, value._saved, value._out = inputs, arrays, out
            value._params = params
        else:
            value._tracked, value._op, value._edges = False, None, ()
        if mode.observer is not None:
            mode.observer.applied(self, inputs, arrays, value)
        return value

    def between(self, x: Any, y: Any) -> Value:
        """`apply` for an operator, with a short cut for the graphs of scalars that it builds."""
        if type(x) is Value:
            a = x._data
            if type(a) is not _float64 or not x._tracked:
                return self.apply((x, y))
            if type(y) is Value and type(b := y._data) is _float64 and y._tracked:
                edges: Sequence[int] = (0, 1)
            elif type(y) in NUMBERS:
                b, edges = y, (0,)
            else:
                return self.apply((x, y))
        elif type(x) in NUMBERS and type(b := y._data) is _float64 and y._tracked:
            a, edges = x, (1,)
        else:
            return self.apply((x, y))
        if not current_mode().ordinary:
            return self.apply((x, y))
        value = _new(Value)
        value._data = value._out = self.forward(a, b)
        value._lent = value._grad = value._lent_grad = value.name = None
        value._index = next_index()
        value._tracked, value._op, value._edges = True, self, edges
        value._inputs, value._saved, value._params = (x, y), (a, b), TWO_SCALARS
        return value

    def record(self, out: Array, inputs: Sequence[Any], params: Params = NO_PARAMS) -> Value:
        """A tracked value that holds `out`, as if the op had made it from `inputs`."""
        value = wrap(out)
        value._tracked, value._op, value._params = True, self, params
        value._inputs, value._saved, value._out = inputs, [plain(item) for item in inputs], out
        value._edges = [position for position, item in enumerate(inputs) if is_tracked(item)]
        return value

    def pull(
        self, g: Array, out: Array, inputs: Sequence[Array], params: Params, edges: Sequence[int]
    ) -> list[Array]:
        """Turn `g`, the gradient at `out`, into the gradient at each input in `edges`."""
        parts = self.run_rules(g, out, inputs, params, edges)
        return [
            self.fit(part, inputs[at], out, at, inputs)
            for at, part in zip(edges, parts, strict=True)
        ]

    def run_rules(
        self, g: Array, out: Array, inputs: Sequence[Array], params: Params, edges: Sequence[int]
    ) -> list[Array]:
        """What the rules return, before any broadcasting is summed back."""
        args = (g, out, *inputs)
        if not self.variadic:
            return [self._run_rule(position, args, params) for position in edges]
        parts = self._run_rule(0, args, params)
        return [parts[position] for position in edges]

    def fit(
        self, gradient: Array, x: Array, out: Array, position: int, inputs: Sequence[Array] = ()
    ) -> Array:
        """Give what a rule returned the shape and dtype of its input `x`, or refuse it."""
        if gradient.shape != x.shape:
            if not self.broadcasts or not (
                (self.builtin and gradient.shape == out.shape)
                or _stretches(x.shape, gradient.shape, (out, *inputs))
            ):
                hint = "" if self.broadcasts else "; if the op broadcasts, declare broadcasts=True"
                raise self._error(
                    position,
                    f"returned shape {gradient.shape} for an input of shape {x.shape}{hint}",
                )
            gradient = unbroadcast(gradient, x.shape)
        return gradient if gradient.dtype == x.dtype else gradient.astype(x.dtype)

    def _error(self, position: int, problem: str) -> RuleError:
        return RuleError(
            f"the rule for input {position} of op {self.name!r} {problem}", self, position
        )

    def _own_param(self, item: Any) -> Any:
        if isinstance(item, Value):
            raise TypeError(
                f"a keyword of op {self.name!r} is a fixed parameter and cannot be a Value; "
                "pass it by position and give it a rule"
            )
        return item.copy() if isinstance(item, np.ndarray | Traced) else item  # type: ignore[union-attr]

    def _typed(self, arrays: Sequence[Array]) -> list[Array]:
        """Python numbers as NumPy scalars, so that users' code can treat all inputs alike."""
        floats = [x.dtype for x in arrays if not is_weak(x) and np.result_type(x).kind == "f"]
        dtype = np.result_type(*floats or [np.float64])
        return [
            as_array(x, dtype) if is_weak(x) and self.rules[0 if self.variadic else at] else x
            for at, x in enumerate(arrays)
        ]

    def _run(self, function: Callable[..., Any], args: Sequence[Any], params: Params) -> Any:
        trace = current_mode().trace
        try:
            args = args if self.builtin else [read_only(arg) for arg in args]
            if trace is None:
                return function(*args, **params)
            return trace.run(self, function, args, params)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise ValueError(
                f"op {self.name!r} changes an argument in place; copy it first"
            ) from error

    def _forward(self, arrays: Sequence[Array], params: Params) -> Array:
        out = self._run(self.forward, arrays, params)
        if self.builtin:
            return out
        if out is None or isinstance(out, tuple) or is_tracked(out):
            raise TypeError(
                f"op {self.name!r} must return one array, made from its inputs alone, "
                f"not a {type(out).__name__}"
            )
        return as_array(plain(out), copy=True)  # foreign code may reuse its buffer

    def _run_rule(self, position: int, args: Sequence[Any], params: Params) -> Any:
        rule = self.rules[position]
        assert rule is not None
        if not any(isinstance(arg, Value) for arg in args):
            return self._checked(self._run(rule, args, params), position, args, plain)
        try:
            if self.builtin:
                return rule(*args, **params)
            with using(in_rule=True):
                return self._checked(self._run(rule, args, params), position, args, lambda x: x)
        except RuleError:
            raise
        except Exception as error:  # foreign code has errors of its own; a real one comes again
            refusal = f"cannot be differentiated: {error}"
        # The rule works on arrays only. Its result is still right, so object only if its own
        # derivative is asked for. Forward mode needs no more than the derivative in g.
        if isinstance(args[0], Value) and any(isinstance(arg, Value) for arg in args[1:]):
            found, cut = (
                self._run_rule(position, [args[0], *map(plain, args[1:])], params),
                args[1:],
            )
        else:
            found, cut = self._run_rule(position, [plain(arg) for arg in args], params), args

        def refuse(*_: Any) -> Any:
            raise self._error(position, refusal)

        # A factor, since forward mode would discard a term that does not depend on g.
        return tree_map(
            lambda x: x if x is None else x * dead_end(floating(x).dtype.type(1), cut, refuse),
            found,
        )

    def _checked(
        self, found: Any, position: int, args: Sequence[Any], unwrap: Callable[[Any], Any]
    ) -> Any:
        def checked(part: Any, at: int) -> Array:
            if part is None or isinstance(part, tuple):
                raise self._error(at, f"returned {part!r:.40}, not an array")
            part = unwrap(part)
            try:  # a copy, as foreign code may reuse its buffer
                return part if isinstance(part, Value) else as_array(part, copy=True)
            except TypeError as error:
                raise self._error(at, f"returned something unusable: {error}") from error

        if self.builtin:
            return found
        if not self.variadic:
            return checked(found, position)
        if not isinstance(found, list | tuple) or len(found) != len(args) - 2:
            raise self._error(
                0, f"must return a list of {len(args) - 2} gradients, one for each input"
            )
        return [
            np.zeros(np.shape(x)) if part is None else checked(part, at)
            for at, (part, x) in enumerate(zip(found, args[2:], strict=True))
        ]

    def __repr__(self) -> str:
        try:
            parameters = inspect.signature(self.forward).parameters.values()
        except ValueError:  # some compiled functions have no signature
            return f"<op {self.name}>"
        shown = [item.replace(annotation=item.empty) for item in parameters]
        if isinstance(self.forward, np.ufunc):
            shown = shown[: self.forward.nin]
        return f"<op {self.name}{inspect.Signature(shown)}>"


def op(
    *rules: Rule | None,
    broadcasts: bool = False,
    numpy: Callable[..., Any] | None = None,
    variadic: bool = False,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Turn a function of NumPy arrays into a differentiable op.

    Give one rule for each positional input: `rule(g, out, *inputs, **params)` returns the
    gradient at that input, given the gradient `g` at the result `out`. A rule of None marks an
    input with no gradient. Keyword arguments are fixed parameters.

    With `broadcasts`, a rule may return the broadcast shape, and the engine sums it back.
    With `numpy=np.foo`, `np.foo(value)` calls the op. With `variadic`, the op takes any number
    of inputs, and its one rule returns a list of their gradients.
    """
    if not rules or not all(rule is None or callable(rule) for rule in rules):
        raise TypeError("op takes one rule for each input: a function (g, out, *inputs), or None")
    if variadic and (len(rules) != 1 or rules[0] is None):
        raise TypeError("a variadic op takes one rule, which returns a gradient for each input")

    def define(forward: Callable[..., Any]) -> Op:
        if not callable(forward):
            raise TypeError("op needs its rules: write @op(lambda g, out, x: ...), not a bare @op")
        own_name = getattr(forward, "__name__", "<lambda>")
        if numpy is not None and (own_name == "<lambda>" or inspect.isbuiltin(forward)):
            own_name = numpy.__name__
        made = Op(forward, rules, name or own_name, broadcasts=broadcasts, variadic=variadic)
        if all(
            str(getattr(r, "__module__", "")).startswith("tinygrad_bp.") for r in rules if r
        ) and any(rules):
            made.builtin = BUILTIN.setdefault(made.name, made) is made
            made.elementwise = made.builtin and isinstance(numpy, np.ufunc) and not numpy.signature
        if not made.builtin:
            made.defaults = _defaults_needed(forward, rules)
        if numpy is not None:
            NUMPY[numpy] = made if isinstance(numpy, np.ufunc) else _called_like(numpy, made)
        return made

    return define


def link(array: Array, parent: Any = None) -> Value:
    """A new tracked value that holds `array` and passes its gradient on to `parent`."""
    value = _identity.record(array, (array,))
    if is_tracked(parent):
        value._inputs, value._edges = (parent,), (0,)
    return value


def dead_end(array: Array, parents: Sequence[Any], refuse: Rule) -> Value:
    """A value that depends on `parents`, but whose rule is to raise."""
    blocked = Op(lambda *_: array, [refuse], "no_derivative", variadic=True)
    blocked.builtin = True
    return blocked.record(array, parents)


def _read_in_place(x: Value, inputs: Sequence[Any]) -> bool:
    """Whether to index an array that is on loan, rather than copy all of it for a part."""
    return x is inputs[0] and (len(inputs) > 1 or x._lent.flags.writeable)


def _defaults_needed(forward: Callable[..., Any], rules: Sequence[Rule | None]) -> Params:
    """The defaults of `forward` for the parameters that a rule cannot do without."""
    if not inspect.isfunction(forward):
        return NO_PARAMS
    taken = [
        parameter
        for rule in filter(inspect.isfunction, rules)
        for parameter in list(inspect.signature(rule).parameters.values())[2:]
        if parameter.default is parameter.empty
    ]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken)
    return {
        name: parameter.default
        for at, (name, parameter) in enumerate(inspect.signature(forward).parameters.items())
        if parameter.default is not parameter.empty
        and (at >= len(rules) or parameter.kind is parameter.KEYWORD_ONLY)
        and (name in [wanted.name for wanted in taken] or (takes_any and len(rules) == 1))
    }


def _called_like(numpy: Callable[..., Any], target: Op) -> Callable[..., Any]:
    """Let `target` be called as NumPy's function is, with inputs and parameters either way."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if target.variadic:
            args = (
                (*args[0], *args[1:])
                if isinstance(args[0], list | tuple) and len(args) == 1
                else args
            )
        elif len(args) != len(target.rules):
            named = list(inspect.signature(numpy).bind(*args, **kwargs).arguments.items())
            args = tuple(item for _, item in named[: len(target.rules)])
            kwargs = dict(named[len(target.rules) :])
        return target(*args, **kwargs)

    call.__wrapped__ = target  # type: ignore[attr-defined]
    return call


def _stretches(shape: Shape, found: Shape, others: Sequence[Array]) -> bool:
    """Whether broadcasting against `others` can have stretched `shape` into `found`."""
    shapes = [getattr(other, "shape", ()) for other in others]
    added = len(found) - len(shape)
    return added >= 0 and all(
        (axis >= -len(shape) and found[axis] == shape[axis])
        or (
            (axis < -len(shape) or shape[axis] == 1)
            and any(len(other) >= -axis and other[axis] == found[axis] for other in shapes)
        )
        for axis in range(-len(found), 0)
    )


_identity = op(lambda g, out, x: g, name="identity")(lambda x: x)
_identity.elementwise = True
