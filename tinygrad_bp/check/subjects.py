"""What is checked: a function that can be run at nearby points, and the gradient it claims."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.modes import Observer, current_mode, using
from ..core.op import Op, RuleError
from ..core.sweep import Sweep
from ..core.transforms import _saved_values
from ..core.tree import is_numbers, leaves, tree_map
from ..core.value import Value, is_tracked, next_index, plain, wrap

_LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(np.__file__).parent}{os.sep}")
_STATE = ("_data", "_lent", "_grad", "_lent_grad", "_tracked")


def users_line() -> str:
    """The innermost `file:line` on the call stack that is outside this package and NumPy."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextmanager
def promoted(values: Sequence[Value]) -> Iterator[None]:
    """Hold `values` in float64 for a `with` block, and then put back all that they were."""
    arrays = [value._read() for value in values]
    states = [[getattr(value, field) for field in _STATE] for value in values]
    try:
        for value, array in zip(values, arrays, strict=True):
            value._write(array.astype(np.float64))
            value._write_grad(None)
        yield
    finally:
        for value, state in zip(values, states, strict=True):
            for field, item in zip(_STATE, state, strict=True):
                setattr(value, field, item)


class Subject(ABC):
    """`call()`, as a function of the numbers in `values`. Its outputs count as one flat vector."""

    linear = True  # whether `pull` takes any weights, and not only ones
    recording = False
    work = 0  # about how many numbers one call handles

    def __init__(self, call: Callable[[], Any], values: Sequence[Value]) -> None:
        self.call, self.values = call, values
        self.start()

    def start(self) -> None:
        self.point = [value._read() for value in self.values]
        self.outputs = self.first_call()
        self.out = _flat(self.outputs)
        floats = [x.dtype for x in self.outputs if x.dtype.kind == "f"]
        self.eps = max(float(np.finfo(dtype).eps) for dtype in [np.float64, *floats])

    @abstractmethod
    def first_call(self) -> list[Array]:
        """The outputs, from a call that also prepares for `pull`."""

    def evaluate(self, position: int = 0, x: Array = None) -> Array:
        """The outputs, with the input at `position` moved to `x`."""
        try:
            if x is not None:
                self.values[position]._write(x if x.ndim else x[()])
            with using(recording=self.recording):
                return _flat(_results(self.call()))
        finally:
            self.rewind()

    def at(self, position: int, x: Array) -> Subject:
        """The same function at another point."""
        try:
            self.values[position]._write(x if x.ndim else x[()])
            other = copy(self)
            other.start()
            return other
        finally:
            self.rewind()

    def rewind(self) -> None:
        for value, array in zip(self.values, self.point, strict=True):
            value._write(array)

    def repeats(self, times: int) -> bool:
        """Whether further calls give the same outputs, but for the order of a sum."""
        return all(
            again.shape == self.out.shape
            and np.allclose(again, self.out, rtol=16 * self.eps, atol=0, equal_nan=True)
            for again in (self.evaluate() for _ in range(times))
        )

    @abstractmethod
    def pull(self, weights: Array) -> list[Array]:
        """The claimed gradient of `weights @ outputs` at each input."""


class ByHand(Subject):
    """A function of arrays, and the gradients that the user's code gave for it."""

    linear = False

    def __init__(
        self, call: Callable[[], Any], values: Sequence[Value], claim: Callable[[], list[Array]]
    ) -> None:
        self.claim = claim
        super().__init__(call, values)

    def first_call(self) -> list[Array]:
        self.gradients = self.claim()
        return _results(self.call())

    def pull(self, weights: Array) -> list[Array]:
        return self.gradients


class Graph(Subject, Observer):
    """A function of values, with the graph that one call recorded."""

    def first_call(self) -> list[Array]:
        self.cuts: list[tuple[Value, str]] = []
        self.born, self.calls = next_index(), 0
        with using(recording=True, observer=self):
            outputs = _results(self.call())
        self.rewind()
        self.sweep = Sweep([out for out in outputs if is_tracked(out)], self.values)
        return outputs

    def applied(self, op: Op, inputs: Sequence[Any], arrays: Sequence[Array], out: Value) -> None:
        self.calls += 1
        self.work += 1000 + sum(getattr(x, "size", 1) for x in arrays)
        for position, item in enumerate(inputs):
            if is_tracked(item) and position not in out._edges and out.dtype.kind == "f":
                declared = not op.variadic and op.rules[position] is None
                why = f"has no rule for input {position}" if declared else "ran under no_grad()"
                self.escaped(item, f"op {op.name!r}, which {why},")

    def escaped(self, value: Value, how: str) -> None:
        if value._tracked:
            self.cuts.append((value, f"{how} at {users_line()}"))

    def swept(self, roots: Any, gradients: Any) -> None:
        self.recording = True  # the function may be calling backward() itself

    def gradients(self, weights: Array, *, on_values: bool = False) -> dict[Value, Array]:
        """The gradient of `weights @ outputs` at every node."""
        seeds: dict[Value, Array] = {}
        start = 0
        for out in self.outputs:
            seed = weights[start : start + out.size].reshape(out.shape)[()]
            start += out.size
            if is_tracked(out):
                seed = seed if seed.dtype == out.dtype else seed.astype(out.dtype)
                seeds[out] = seeds[out] + seed if out in seeds else seed
        try:
            return self.sweep.run(seeds, _saved_values if on_values else None)
        except (ValueError, TypeError, IndexError) as error:
            if not isinstance(error, RuleError):  # such as a product that lacks its transpose
                self.find_rule_that_raises()
            raise

    def find_rule_that_raises(self) -> None:
        for node, positions in self.steps():
            op: Any = node._op
            for at in positions:
                try:
                    op.pull(np.ones_like(node._out)[()], node._out, node._saved, node._params, [at])
                except (ValueError, TypeError, IndexError) as error:
                    problem = f"the rule for input {at} of op {op.name!r} raised {error!r}"
                    raise RuleError(problem, op, at) from error

    def pull(self, weights: Array, *, on_values: bool = False) -> list[Array]:
        found = self.gradients(weights, on_values=on_values)
        return [found[x] if x in found else np.zeros(x.shape) for x in self.values]

    @property
    def is_one_op(self) -> bool:
        """Whether the function does nothing but call an op on its inputs, in their order."""
        out = self.outputs[0]
        if len(self.outputs) > 1 or not is_tracked(out) or self.calls != 1 or self.cuts:
            return False
        return [id(out._inputs[at]) for at in out._edges] == [id(x) for x in self.values]

    def steps(self) -> list[tuple[Value, Sequence[int]]]:
        """The nodes between the inputs and the outputs, each with the inputs that matter."""
        pruned = self.sweep.edges
        steps = [(x, x._edges if pruned is None else pruned[x]) for x in self.sweep.nodes]
        return [(node, positions) for node, positions in steps if positions]

    def backward(self, weights: Array, only: int | None = None) -> Iterator[Graph]:
        """The gradients (or `only` one) as a function of the inputs, and then of the weights.

        The derivative of the first is the second derivative, and that of the other is forward mode.
        """
        g = Value(weights)

        def gradient() -> list[Array]:
            graph, wanted = Graph(self.call, self.values), current_mode().recording
            found = graph.pull(g if wanted else g._read(), on_values=wanted)
            return found if only is None else [found[only]]

        return (Graph(gradient, values) for values in (self.values, [g]))


def of_node(node: Value, positions: Sequence[int]) -> Graph:
    """The op of `node` alone, at the numbers that it saw."""
    op: Any = node._op
    inputs = [wrap(x) if isinstance(x, np.ndarray) else x for x in node._saved]
    for position in positions:
        inputs[position] = Value(node._saved[position], dtype=np.float64)
    return Graph(lambda: op.apply(inputs, node._params), [inputs[at] for at in positions])


def _results(tree: Any) -> list[Array]:
    found = leaves(tree_map(_result, tree, is_numbers))
    if not found:
        raise TypeError("the function returned nothing to check")
    return found


def _result(leaf: Any) -> Array:
    if leaf is None:
        raise TypeError("the function returned None, which has no derivative")
    return leaf if isinstance(leaf, Value) else as_array(leaf)


def _flat(outputs: Sequence[Array]) -> Array:
    return np.concatenate([plain(out) for out in outputs], axis=None, dtype=np.float64)
