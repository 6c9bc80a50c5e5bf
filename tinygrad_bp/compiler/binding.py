"""Where a program's inputs come from and where its outputs go: state, and the call's result."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.op import NO_PARAMS, Op
from ..core.value import Value, wrap
from .graph import Program
from .trace import Trace
from .tracer import Tracer

# Makes one part of a result from the program's outputs and the call's Value arguments.
Maker = Callable[[Sequence[Array], Sequence[Value]], Any]


def _refuse_gradient(*_: Any) -> Any:
    raise RuntimeError(
        "the result of a jit function keeps no graph: call backward() inside the function, "
        "differentiate it with grad, or use its .detach() if no gradient should flow"
    )


_COMPILED = Op(lambda x: x, [_refuse_gradient], "jit")
_ANY_PARAMETER = (Value(0.0),)


class Binding:
    """The end of a trace, in a form that serves later calls with other Value arguments.

    A *place* is a value from outside, or the position of one among the arguments.
    """

    def __init__(
        self, trace: Trace, values: Sequence[Value], result: Any, reached: Container[int]
    ) -> None:
        self._positions = {value: at for at, value in reversed(list(enumerate(values)))}
        # An argument that the function can also reach by itself stands for no other value.
        self._pinned = [(at, value) for at, value in enumerate(values) if id(value) in reached]
        self._outputs: list[Tracer] = []
        self._layout: list[Any] = []  # all that two traces must share besides their program
        self._trace, self._reached = trace, reached
        self._result = self._maker(result)
        self._writes = [
            (self._place(value), grad, self._source(array)) for value, grad, array in trace.writes()
        ]
        self._reads = [(self._place(read.value), read.grad, read.form) for read in trace.reads]
        self._layout += [read[1:] for read in self._reads]
        self.outer_values = {read.value for read in trace.reads} - self._positions.keys()
        self.program = Program(trace.graph, trace.inputs, [x.node for x in self._outputs])
        self._positions, self._reached = {}, ()
        del self._trace

    def traced_outputs(self) -> list[Array]:
        """The outputs of the traced call itself. Ask once."""
        outputs, self._outputs = self._outputs, []
        return [np.array(x.concrete)[()] for x in outputs]

    def agrees_with(self, other: Binding) -> bool:
        same_work = self.program.fingerprint() == other.program.fingerprint()
        return same_work and self._layout == other._layout

    def read(self, values: Sequence[Value], inputs: list[Array]) -> bool:
        """Add the state that the program needs to `inputs`, if it is of the traced form."""
        if values and (
            not self.outer_values.isdisjoint(values)
            or any(values[at] is not value for at, value in self._pinned)
        ):
            return False
        found = []
        for value, grad, form in self._reads:
            if type(value) is int:
                value = values[value]
            if grad:
                array = value._settle_grad()
                if array is None:
                    if form is None:
                        continue
                    return False
            else:
                array = value._data if value._lent is None else value._settle()
                if type(array) is float:
                    array = np.float64(array)
            if (array.shape, array.dtype) != form:
                return False
            found.append(array)
        inputs += found
        return True

    def finish(self, values: Sequence[Value], outputs: Sequence[Array]) -> Any:
        """Apply the changes to state, all of them even after Ctrl-C, and build the result."""
        try:
            self._write(values, outputs)
        except BaseException:
            self._write(values, outputs)
            raise
        return self._result(outputs, values)

    def _write(self, values: Sequence[Value], outputs: Sequence[Array]) -> None:
        for value, grad, source in self._writes:
            if type(value) is int:
                value = values[value]
            array = outputs[source] if type(source) is int else source(outputs, values)
            if grad:
                value._grad, value._lent_grad = array, None
            else:
                value._data, value._lent = array, None

    def _source(self, array: Tracer | None) -> Any:
        """A maker of `array`, or just its position if it is an output, which saves a call."""
        at, make = len(self._outputs), self._maker(array)
        return at if array is not None and not array.weak and at < len(self._outputs) else make

    def _place(self, value: Value) -> Any:
        place = self._positions.get(value, value)
        self._layout.append(place if type(place) is int else id(place))
        return place

    def _maker(self, item: Any) -> Maker:
        self._layout.append(type(item))
        if isinstance(item, Tracer | np.ndarray):
            return self._array_maker(self._trace.traced(item))
        if isinstance(item, Value):
            return self._value_maker(item)
        if isinstance(item, dict):
            keys, values_of = list(item), self._maker(list(item.values()))
            self._layout.append(keys)
            return lambda *given: dict(zip(keys, values_of(*given), strict=True))
        if isinstance(item, list | tuple):
            parts = [self._maker(part) for part in item]
            self._layout.append(len(parts))
            build = getattr(item, "_make", type(item))
            return lambda outputs, values: build([make(outputs, values) for make in parts])
        if item is None or isinstance(item, int | float | str | np.generic | np.dtype):
            self._layout.append(repr(item))
        elif id(item) in self._reached:
            self._layout.append(id(item))
        else:
            raise TypeError(
                "a jit function returns arrays, values and numbers, alone or in lists, tuples "
                f"and dicts, not a {type(item).__name__}"
            )
        return lambda outputs, values: item

    def _array_maker(self, array: Tracer) -> Maker:
        if array.node.constant and not isinstance(array.concrete, np.ndarray):
            return self._maker(array.concrete)
        at = len(self._outputs)
        self._outputs.append(array)
        if array.weak:
            return lambda outputs, values: outputs[at].item()
        return lambda outputs, values: outputs[at]

    def _value_maker(self, value: Value) -> Maker:
        if value._index < self._trace.start:
            place = self._place(value)
            pick = itemgetter(place) if type(place) is int else lambda _: place
            return lambda outputs, values: pick(values)
        data, grad = self._maker(value._settle()), self._maker(value._settle_grad())
        name, tracked, has_graph = value.name, value._tracked, value._op is not None
        self._layout.append((name, tracked, has_graph))

        def make(outputs: Sequence[Array], values: Sequence[Value]) -> Value:
            made = wrap(data(outputs, values))
            made._grad, made.name, made._tracked = grad(outputs, values), name, tracked
            if has_graph:
                made._op, made._params, made._edges = _COMPILED, NO_PARAMS, (0,)
                made._inputs, made._saved, made._out = _ANY_PARAMETER, (made._data,), made._data
            return made

        return make
