"""Derivatives as functions: grad, vjp, jvp, jacobian and what follows from them.

Each gives its arguments fresh nodes and sweeps back to those alone, so nested transforms cannot
mistake each other's perturbations. Forward mode is reverse mode twice: a pullback is linear in
its cotangent, and the transpose of that linear map is the pushforward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from .arrays import Array, as_array, floating
from .modes import current_mode, using
from .op import RuleError, link
from .sweep import Sweep, saved_arrays
from .tree import is_numbers, leaves, leaves_like, rebuild, tree_map
from .value import Value, is_tracked, plain, wrap

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class Linearization:
    """One call of `f`, kept so that gradients can be pulled back through it."""

    def __init__(self, f: Function, primals: Any) -> None:
        self.recording = current_mode().recording
        self.given_values = any(isinstance(leaf, Value) for leaf in leaves(primals))
        self.primals = tree_map(self._fresh, primals, is_numbers)
        self.inputs: list[Value] = leaves(self.primals)
        with using(recording=True, in_transform=True):
            self.result = tree_map(_as_result, f(self.primals), is_numbers)
        self.outputs: list[Value] = leaves(self.result)
        self.sweep = Sweep([out for out in self.outputs if out._tracked], self.inputs)
        # If someone further out may differentiate the result, rules must build a graph too.
        self.nested = self.recording and self.sweep.reaches_outside

    def _fresh(self, leaf: Any) -> Value:
        array = leaf._read() if isinstance(leaf, Value) else as_array(leaf, copy=True)
        return link(floating(array), leaf if self.recording else None)

    def value(self) -> Any:
        return tree_map(lambda out: self.finish(out if self.nested else out._read()), self.result)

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

    def finish(self, item: Array) -> Any:
        """`item` for the caller: a value if it may matter to a gradient, else a new array."""
        if is_tracked(item):
            return item
        if self.nested or self.given_values:
            return wrap(as_array(plain(item)))
        return as_array(plain(item), copy=True)


def vjp(f: Function, *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return `f(*primals)` and its pullback, which maps a cotangent to one gradient a primal."""
    call = Linearization(lambda args: f(*args), primals)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        gradients = call.pull(_vectors(call.result, cotangent, "cotangent"))
        return tuple(rebuild(call.primals, map(call.finish, gradients)))

    return call.value(), pullback


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Return `f(*primals)` and its derivative along `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples of primals and tangents, as in jvp(f, (x,), (v,))")
    call = Linearization(lambda args: f(*args), tuple(primals))
    pushed = call.transposed().pull(_vectors(call.primals, tangents, "tangents"))
    return call.value(), rebuild(call.result, map(call.finish, pushed))


def value_and_grad(f: Function, argnums: Argnums = 0) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives `f`, which must be scalar, and its gradient."""

    @wraps(f, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = _linearize(f, argnums, args, kwargs)
        out = call.result
        if not isinstance(out, Value) or out.shape:
            found = f"shape {out.shape}" if isinstance(out, Value) else f"a {type(out).__name__}"
            raise TypeError(f"grad needs a scalar result, got {found}; sum it, or use jacobian")
        gradients = call.pull([out.dtype.type(1)])
        return call.value(), rebuild(call.primals, map(call.finish, gradients))

    return value_and_gradient


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the gradient of scalar `f` by the argument, or tuple of arguments, `argnums`."""
    both = value_and_grad(f, argnums)

    @wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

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
        rows = [
            rebuild(
                call.primals,
                (
                    call.finish(block.reshape(out.shape + x.shape))
                    for x, block in zip(call.inputs, row, strict=True)
                ),
            )
            for out, row in zip(call.outputs, blocks or _blocks(call, axis=0), strict=True)
        ]
        return rebuild(call.result, rows)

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


def _linearize(f: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any) -> Linearization:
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


def _as_result(leaf: Any) -> Value:
    if leaf is None:
        raise TypeError("the function returned None, which has no derivative")
    return leaf if isinstance(leaf, Value) else wrap(as_array(leaf, copy=True))


def _vectors(like: Any, tree: Any, what: str) -> list[Array]:
    """The leaves of `tree`, with the shapes and dtypes of the values in `like`."""
    vectors = []
    for value, leaf in zip(leaves(like), leaves_like(like, tree, what), strict=True):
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
