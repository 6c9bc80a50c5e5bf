"""Derivatives as functions: grad, vjp, jvp, jacobian and what follows from them.

Each gives its arguments fresh nodes and sweeps back to those alone, so nested transforms cannot
mistake each other's perturbations. Forward mode is reverse mode twice: a pullback is linear in
its cotangent, and the transpose of that linear map is the pushforward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np

from .arrays import Array, as_array, floating, read_only, sole_owner
from .modes import current_mode, using
from .op import RuleError, link
from .sweep import Sweep, saved_arrays
from .tree import is_numbers, leaves, leaves_like, tree_map
from .value import Value, is_tracked, plain, wrap

Function = Callable[..., Any]
Argnums = int | Sequence[int]

_LARGE = 4096  # elements, past which a copy costs more than the care needed to avoid it


class Linearization:
    """One call of `f`, kept so that gradients can be pulled back through it."""

    def __init__(self, f: Function, primals: Any) -> None:
        self.recording = current_mode().recording
        self.given_values = False
        self.inputs: list[Value] = []
        self.primals = tree_map(self._fresh, primals, is_numbers)
        with using(recording=True, in_transform=True):
            result = f(self.primals)
        if result is None:
            raise TypeError("the function returned None, which has no derivative")
        self.result = tree_map(_as_result, result, is_numbers)
        self.outputs: list[Value] = [out for out in leaves(self.result) if out is not None]
        self.sweep = Sweep([out for out in self.outputs if out._tracked], self.inputs)
        # If someone further out may differentiate the result, rules must build a graph too.
        self.nested = self.recording and self.sweep.reaches_outside

    def _fresh(self, leaf: Any) -> Value | None:
        if leaf is None:
            return None
        if isinstance(leaf, Value):
            self.given_values = True
            value = link(floating(leaf._read()), leaf if self.recording else None)
        elif _is_large(leaf) and leaf.dtype.kind == "f" and current_mode().ordinary:
            value = link(read_only(leaf))
            value._lent = value._data  # so a lookup in a table need not copy the table
        else:
            value = link(floating(as_array(leaf, copy=True)))
        self.inputs.append(value)
        return value

    def value(self) -> Any:
        return self.finish(self.result, [x if self.nested else x._read() for x in self.outputs])

    def pull(self, cotangents: Sequence[Array | None]) -> list[Array]:
        """The gradient at each input, given one at each output (None stands for zero)."""
        seeds: dict[Value, Array] = {}
        for out, cotangent in zip(self.outputs, cotangents, strict=True):
            if out._tracked:
                seed = np.zeros(out.shape, out.dtype)[()] if cotangent is None else cotangent
                seeds[out] = seeds[out] + seed if out in seeds else seed
        recording = current_mode().recording
        if self.nested and recording:
            gradients = self.sweep.run(seeds, _saved_values)
        else:
            on_values = any(isinstance(seed, Value) for seed in seeds.values())
            gradients = self.sweep.run(seeds, saved_arrays if on_values else None)
        return [
            gradients[x] if x in gradients else np.zeros(x.shape, x.dtype)[()] for x in self.inputs
        ]

    def transposed(self) -> Linearization:
        """The pullback as a function of its cotangents. Pulling through it pushes forward."""
        ones = tuple(np.ones(out.shape).astype(floating(out._read()).dtype) for out in self.outputs)
        return Linearization(lambda cotangents: tuple(self.pull(cotangents)), ones)

    def finish(self, like: Any, items: list[Array]) -> Any:
        """Move `items` into a nest shaped as `like`.

        Each becomes a value if it may matter to a gradient, else an array of the caller's own.
        """
        finished = []
        while items:
            held = SimpleNamespace(item=items.pop())
            if is_tracked(held.item) or (_is_large(held.item) and self._may_keep(held)):
                finished.append(held.item)
            elif self.nested or self.given_values:
                finished.append(wrap(as_array(plain(held.item))))
            else:
                finished.append(as_array(plain(held.item), copy=True))
        return _rebuild(like, reversed(finished))

    def _may_keep(self, held: SimpleNamespace) -> bool:
        return not (self.nested or self.given_values) and sole_owner(held, "item")


def vjp(f: Function, *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return `f(*primals)` and its pullback, which maps a cotangent to one gradient a primal."""
    call = Linearization(lambda args: f(*args), primals)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        gradients = call.pull(_vectors(call.result, cotangent, "cotangent"))
        return tuple(call.finish(call.primals, gradients))

    return call.value(), pullback


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Return `f(*primals)` and its derivative along `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples of primals and tangents, as in jvp(f, (x,), (v,))")
    call = Linearization(lambda args: f(*args), tuple(primals))
    pushed = call.transposed().pull(_vectors(call.primals, tangents, "tangents"))
    return call.value(), call.finish(call.result, pushed)


def value_and_grad(f: Function, argnums: Argnums = 0) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives `f`, which must be scalar, and its gradient."""

    @wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = _linearize(f, argnums, args, kwargs)
        gradient = _gradient(call)
        return call.value(), gradient

    return value_and_gradient


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the gradient of scalar `f` by the argument, or tuple of arguments, `argnums`."""

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return _gradient(_linearize(f, argnums, args, kwargs))

    return gradient


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the Jacobian of `f`, shaped as the result and then the argument.

    It takes one sweep for each element of the argument or of the result, whichever is smaller.
    """

    @wraps(f, updated=())
    def matrix(*args: Any, **kwargs: Any) -> Any:
        call = _linearize(f, argnums, args, kwargs)
        blocks = None
        if sum(x.size for x in call.inputs) < sum(out.size for out in call.outputs):
            try:
                blocks = list(zip(*_blocks(call.transposed(), axis=-1), strict=True))
            except RuleError:  # a rule that only works on arrays has no forward mode
                blocks = None
        rows = []
        for out, row in zip(call.outputs, blocks or _blocks(call, axis=0), strict=True):
            pairs = zip(call.inputs, row, strict=True)
            shaped = [block.reshape(out.shape + x.shape) for x, block in pairs]
            rows.append(call.finish(call.primals, shaped))
        return _rebuild(call.result, rows)

    return matrix


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the second derivatives of `f`: the Jacobian of its Jacobian."""
    return jacobian(jacobian(f, argnums), argnums)


def hvp(f: Function) -> Function:
    """Return `product(x, v, *args)`: the Hessian of `f(x, *args)` times `v`, never built."""
    gradient = grad(f)

    def product(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        return vjp(lambda at: gradient(at, *args, **kwargs), x)[1](v)[0]

    return product


def _gradient(call: Linearization) -> Any:
    out = call.result
    if not isinstance(out, Value) or out.shape:
        found = f"shape {out.shape}" if isinstance(out, Value) else f"a {type(out).__name__}"
        raise TypeError(f"grad needs a scalar result, got {found}; sum it, or use jacobian")
    return call.finish(call.primals, call.pull([out.dtype.type(1)]))


def _linearize(f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any) -> Linearization:
    if argnums == 0 and args:
        return Linearization(lambda x: f(x, *args[1:], **kwargs), args[0])
    single = not isinstance(argnums, Sequence)
    chosen: Any = [argnums] if single else list(argnums)  # type: ignore[arg-type]
    if not all(-len(args) <= at < len(args) for at in chosen):
        raise TypeError(f"argnums={argnums}, but the call has {len(args)} positional argument(s)")
    if len({at % len(args) for at in chosen}) < len(chosen):
        raise ValueError(f"argnums={argnums} names an argument twice")

    def call(primals: Any) -> Any:
        merged = list(args)
        for at, primal in zip(chosen, [primals] if single else primals, strict=True):
            merged[at] = primal
        return f(*merged, **kwargs)

    return Linearization(call, args[chosen[0]] if single else tuple(args[at] for at in chosen))


def _blocks(call: Linearization, axis: int) -> list[list[Array]]:
    """For each output and input, the gradients of the output's elements stacked along `axis`."""
    blocks: list[list[Array]] = []
    for out in call.outputs:
        rows = []
        for element in range(out.size):
            basis = np.zeros(out.size, floating(out._read()).dtype)
            basis[element] = 1
            seeds: list[Any] = [None] * len(call.outputs)
            seeds[len(blocks)] = basis.reshape(out.shape)[()]
            rows.append(call.pull(seeds))
        blocks.append([
            np.stack([row[at] for row in rows], axis) if rows else np.zeros(0, x.dtype)
            for at, x in enumerate(call.inputs)
        ])  # fmt: skip
    return blocks


def _is_large(x: Any) -> bool:
    return type(x) is np.ndarray and x.size > _LARGE


def _as_result(leaf: Any) -> Value | None:
    return leaf if leaf is None or isinstance(leaf, Value) else wrap(as_array(leaf, copy=True))


def _rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A nest shaped as `like` that holds `items`. None holds nothing, as in JAX."""
    remaining = iter(items)
    return tree_map(lambda leaf: leaf if leaf is None else next(remaining), like)


def _vectors(like: Any, tree: Any, what: str) -> list[Array]:
    """The leaves of `tree`, with the shapes and dtypes of the values in `like`."""
    vectors = []
    for value, leaf in zip(leaves(like), leaves_like(like, tree, what), strict=True):
        if value is None:
            continue
        vector = (
            leaf
            if is_tracked(leaf) and current_mode().recording
            else as_array(plain(leaf), copy=True)
        )
        if vector.shape != value.shape:
            raise ValueError(f"the {what} has shape {vector.shape} where {value.shape} is needed")
        vectors.append(vector if vector.dtype == value.dtype else vector.astype(value.dtype))
    return vectors


def _saved_values(node: Value) -> tuple[Array, Sequence[Array]]:
    """The result and inputs of `node` as values, with the numbers that forward saw."""
    inputs = list(node._saved)
    for position in node._edges:
        inputs[position] = _as_seen(node._inputs[position], inputs[position])
    return _as_seen(node, node._out), inputs


def _as_seen(value: Value, array: Array) -> Value:
    return value if value._read() is array else link(array, value)
