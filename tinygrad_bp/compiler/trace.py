"""One traced call: the NumPy work that it does, and the state that it reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, Shape, as_array
from ..core.modes import Access, using
from ..core.op import Op
from ..core.tree import leaves, tree_map
from ..core.value import Value, next_index, wrap
from .graph import Graph, Node, TraceError
from .tracer import ShapeError, Tracer, call, concretes


class Read(NamedTuple):
    """State that a program needs. A gradient that was absent has no node."""

    value: Value
    grad: bool
    node: Node | None

    @property
    def form(self) -> tuple[Shape, np.dtype[Any]] | None:
        return None if self.node is None else (self.node.shape, self.node.dtype)


class Write(NamedTuple):
    """State that a program changes. A gradient that is cleared has no array."""

    value: Value
    grad: bool
    array: Tracer | None


class Trace:
    """Values from outside get stand-ins, so a trace changes nothing until `writes` is applied."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.inputs: list[Node] = []
        self.reads: list[Read] = []
        self.ops: dict[Op, None] = {}
        self.open = True
        self.start = next_index()
        self._stand_ins: dict[Value, Value] = {}
        self._grad_written: dict[Value, bool] = {}
        self._differentiated: list[Value] = []
        self._failure: TraceError | None = None
        self._depth = 0
        self._uses: Counter[str] = Counter()

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with using(trace=self):
                yield
        except Exception:
            if self._failure is None:
                raise
        finally:
            self.open = False
            self._stand_ins, self._differentiated = {}, []  # their tracers point back here
        if self._failure is not None:  # even if NumPy or the function caught it
            raise self._failure

    def failed(self, error: TraceError) -> TraceError:
        self._failure = error
        return error

    def refuse(self, action: str, instead: str = "Move that out of the function") -> TraceError:
        return self.failed(
            TraceError(f"jit cannot compile a function that {action}. {instead}, or drop jit")
        )

    def input(self, concrete: Array, name: str) -> Tracer:
        array = np.asarray(concrete)
        node = self.graph.add("input", (), len(self.inputs), array.shape, array.dtype)
        node.name = name
        self.inputs.append(node)
        return Tracer(self, node, concrete)

    def argument(self, concrete: Array, name: str) -> Tracer:
        """An input that belongs to the caller."""

        def refuse(_: Tracer) -> None:
            raise self.refuse(
                f"changes its argument {name} in place", "Return the new array or pass a Value"
            )

        tracer = self.input(concrete, name)
        tracer._write_back = refuse
        return tracer

    def writes(self) -> list[Write]:
        """What the call has changed. Ask at its end."""
        before = {(read.value, read.grad): read.node for read in self.reads}
        found = []
        for value, state in self._stand_ins.items():
            data = self.traced(state._settle())
            if data.node is not before[value, False]:
                found.append(Write(value, False, data))
            if value in self._grad_written:
                gradient = state._settle_grad()
                gradient = None if gradient is None else self.traced(gradient)
                node = None if gradient is None else gradient.node
                if self._grad_written[value] or node is not before[value, True]:
                    found.append(Write(value, True, gradient))
        self._name_nodes(found)
        return found

    def _name_nodes(self, writes: Sequence[Write]) -> None:
        for value in self._differentiated:
            state = self._stand_ins.get(value, value)
            data, gradient = state._data, state._grad
            if type(data) is Tracer and type(gradient) is Tracer:
                name = self._first_name(value) or data._node.name
                gradient._node.name = gradient._node.name or (name and f"d_{name}")
        for value, grad, array in writes:
            if array is not None and not grad and array.node.kind != "input":
                array.node.name = f"new_{self._first_name(value)}"

    def _first_name(self, value: Value) -> str:
        return value.name or (_unnamed(value._data) if value in self._stand_ins else "")

    # What the engine calls: see core.modes.Recorder.

    def stand_in(self, value: Value, access: Access) -> Value:
        if access == "write grad":
            self._differentiated.append(value)
        if value._index > self.start:
            return value
        state = self._stand_ins.get(value)
        if state is None:
            state = self._stand_ins[value] = wrap(self._read(value, False, value._settle()))
        if access == "write grad":
            self._grad_written[value] = True
        elif access == "read grad" and value not in self._grad_written:
            gradient = value._settle_grad()
            state._grad = self._read(value, True, None if gradient is None else gradient.copy())
            self._grad_written[value] = False
        return state

    def _read(self, value: Value, grad: bool, array: Array) -> Tracer | None:
        if type(array) is Tracer:
            _ = array.node  # left over from another trace, so this raises
        name = ("d_" if grad else "") + (value.name or _unnamed(array))
        tracer = None if array is None else self.input(array, name)
        self.reads.append(Read(value, grad, None if tracer is None else tracer.node))
        return tracer

    def traced(self, array: Array) -> Tracer:
        if type(array) is Tracer:
            return array
        concrete = array.copy() if isinstance(array, np.ndarray) else array
        return Tracer(self, self.graph.const(array), concrete)

    def run(
        self, op: Op, function: Callable[..., Any], args: Sequence[Any], params: Mapping[str, Any]
    ) -> Any:
        self.ops[op] = None
        given = leaves((args, dict(params)))
        if any(isinstance(x, Value) for x in given) or not any(type(x) is Tracer for x in given):
            return function(*args, **params)
        earlier, self._failure = self._failure, None
        self._depth += 1
        try:
            result = function(*args, **params)
            traceable = self._failure is None
        except Exception as error:
            if isinstance(error, ShapeError) and op.builtin:
                raise
            traceable = False
        finally:
            self._depth -= 1
        self._failure = earlier
        if not traceable:  # the program will call it on real arrays
            with using(trace=None):
                result = function(*concretes(args), **concretes(dict(params)))
            result = tree_map(lambda x: x if x is None else as_array(x, copy=True), result)
            result = call(self, function, args, params, result, foreign=op.name)
        if function is op.forward and not self._depth and type(result) is Tracer:
            self._name_result(op, args, result._node)
        return result

    def _name_result(self, op: Op, args: Sequence[Any], node: Node) -> None:
        if not node.name and node.root is node and not hasattr(np, op.name):
            self._uses[op.name] += 1
            node.name = f"{op.name}{self._uses[op.name]}"
            if len(args) == 1 and type(args[0]) is Tracer:
                args[0]._node.name = args[0]._node.name or f"{node.name}_input"

    def require(self, condition: Array, message: str) -> None:
        if not condition.concrete:
            raise ValueError(message)
        self.graph.require(condition.node, message)

    def rescue(self, plain: Array, careful: Array) -> Array:
        if type(careful) is not Tracer:
            return careful
        args = (self.traced(plain).node, careful.node)
        if args[0] is args[1]:
            return careful
        node = self.graph.add("rescue", args, None, careful.shape, careful.dtype)
        return Tracer(self, node, careful.concrete)


def _unnamed(array: Array) -> str:
    return "rate" if type(array) is float else "value"
