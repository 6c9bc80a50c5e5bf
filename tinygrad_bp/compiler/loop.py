"""Many calls of one step as a single program, which carries the state from step to step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array, as_array
from ..core.value import commit
from .executable import Executable, runs_to_repay_native
from .graph import Program, TraceError
from .trace import Trace
from .watch import Watch


class Loop:
    """`step(rows, *data)`, which returns a number, for one `rows` after another.

    Tracing changes no state, so every step runs the same program and a run that is resumed
    equals one that never stopped. Gradients are not kept. `roots` is what `step` reads from.
    """

    def __init__(
        self,
        step: Callable[..., Array],
        rows: Array,
        data: dict[str, Array],
        roots: Sequence[Any],
        *,
        distrust: bool,
    ) -> None:
        self._data = list(data.values())
        before = Watch(roots)
        random_state = before.random_state()
        programs = []
        for _ in range(2):
            programs.append(self._trace(step, {"rows": rows, **data}))
            if before.random_state() != random_state or (distrust and not before.holds()):
                break
        if len(programs) < 2 or programs[0].fingerprint() != programs[1].fingerprint():
            raise TraceError(
                "the training step cannot be compiled, because it does different work each time: "
                'a program would freeze its random numbers and counters. Use backend="eager"'
            )
        self._watch = Watch([*roots, *self._ops, *(value for value, _ in self._reads)])
        self._executable = Executable(programs[1], [rows, *self._data])

    def _trace(self, step: Callable[..., Array], arguments: dict[str, Array]) -> Program:
        trace = Trace()
        with trace.recording():
            logged = step(*(trace.argument(array, name) for name, array in arguments.items()))
            changes = {
                value: new for value, grad, new in trace.writes() if new is not None and not grad
            }
            reads = {read.value: read for read in trace.reads if not read.grad}
            outputs = [
                trace.traced(logged).astype(np.float64).node,
                *(x.node for x in changes.values()),
            ]
        inputs = trace.inputs[: len(arguments)] + [
            read.node for read in reads.values() if read.node
        ]
        positions = {value: at for at, value in enumerate(reads, len(arguments))}
        program = Program(trace.graph, inputs, outputs, [positions[value] for value in changes])
        needs_gradient = any(read.grad and read.node in program.users for read in trace.reads)
        if needs_gradient or any((x.shape, x.dtype) != reads[v].form for v, x in changes.items()):
            raise TraceError('a compiled step cannot keep gradients or resize; use backend="eager"')
        self._reads = [(value, read.form) for value, read in reads.items()]
        self._changed, self._ops = list(changes), list(trace.ops)
        self._weak = [at for at, new in enumerate(changes.values()) if new.weak]
        return program

    @property
    def backend(self) -> str:
        return self._executable.backend

    def use(self, backend: str, steps: int) -> None:
        """Compile for `backend`, expecting to run this many steps."""
        if backend == "auto":
            pays = steps >= runs_to_repay_native(self._executable.program)
            backend = "native" if pays else "numpy"
        self._executable.use(backend)

    def use_masks(self) -> None:
        if not self._executable.masked:
            self._executable.use_masks()

    def is_current(self) -> bool:
        """Whether all that the trace took as constant is still as it was."""
        for value, form in self._reads:
            array = value._settle()
            if type(array) is not float and (array.shape, array.dtype) != form:
                return False
        return self._watch.holds()

    def run(self, rows: Array) -> Array:
        """Take a step for each row of `rows`. The log is short if a step failed before its end."""
        state = [value._settle() for value, _ in self._reads]
        state = [as_array(x) if type(x) is float else x for x in state]
        log, state = self._executable([rows, *self._data, *state])
        for at in self._weak:
            state[at] = state[at].item()
        commit(zip(self._changed, state, strict=True))
        return log
