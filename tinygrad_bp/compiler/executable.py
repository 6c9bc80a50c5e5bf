"""A program made ready to run, on the back end that suits it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from ..core.arrays import Array
from ..extras import import_extra
from . import numpy_backend
from .graph import Program
from .passes import NEEDS_MASKS, optimise

BACKENDS = ("auto", "numpy", "native")


def check_backend(backend: str, allowed: Sequence[str] = BACKENDS) -> None:
    if backend not in allowed:
        raise ValueError(f"backend must be one of {', '.join(allowed)}; got {backend!r}")
    if backend == "native":
        import_extra("llvmlite", "native")


def runs_to_repay_native(program: Program) -> float:
    """After how many runs the native back end has made up for compiling."""
    if find_spec("llvmlite") is None:
        return float("inf")
    from .native import runs_to_repay

    return runs_to_repay(program)


class Executable:
    """Runs a traced program. Threads may share one.

    A plain program maps its inputs to a list of new arrays. A loop takes one row of its first
    input a step, and returns what it logged and its last state; the log is short if a step failed.
    """

    def __init__(self, traced: Program, examples: Sequence[Array] = ()) -> None:
        self._traced, self._examples = traced, examples
        self.masked = False
        self.program = optimise(traced, masked=False)
        self.backend = "numpy"
        self._pool: tuple[Callable[[], Callable[..., Any]], list[Callable[..., Any]]] | None = None

    def use(self, backend: str) -> None:
        """Compile for `backend`. A program too long for the native one goes to NumPy."""
        make = None
        if backend == "native":
            from . import native

            make = native.build(self.program, self._examples)
        self._pool = (make or numpy_backend.build(self.program), [])
        self.backend = "native" if make else "numpy"

    def use_masks(self) -> None:
        """From now on, do the extra work that keeps unselected NaNs out of gradients."""
        self.program = optimise(self._traced, masked=True)
        self.use(self.backend)
        self.masked = True

    def __call__(self, inputs: Sequence[Array]) -> Any:
        assert self._pool is not None
        make, idle = self._pool
        try:
            run = idle.pop()
        except IndexError:
            run = make()
        try:
            return run(*inputs)
        except ValueError as error:
            if error.args != (NEEDS_MASKS,):
                raise
        finally:
            idle.append(run)
        self.use_masks()
        return self(inputs)
