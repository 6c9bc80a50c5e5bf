"""What the engine is doing right now. Each thread and task has its own mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from .arrays import Array
    from .op import Op
    from .value import Value

Access = Literal["data", "read grad", "write grad"]


class Recorder(Protocol):
    """What the engine needs from the compiler while a function is being traced."""

    def stand_in(self, value: Value, access: Access) -> Value:
        """The value that holds the state of `value` for the length of the trace."""

    def traced(self, array: Array) -> Array:
        """`array` as a constant of the trace."""

    def run(
        self, op: Op, function: Callable[..., Any], args: Sequence[Any], params: Mapping[str, Any]
    ) -> Any:
        """Call the forward function of `op` or one of its rules."""

    def require(self, condition: Array, message: str) -> None:
        """Repeat a check of the data in every run of the program."""

    def rescue(self, plain: Array, careful: Array) -> Array:
        """`plain`, or `careful` in a run where `plain` holds a NaN."""


class Observer:
    """Sees the engine at work. The checker and `detect_anomaly` override what they need."""

    def applied(self, op: Op, inputs: Sequence[Any], arrays: Sequence[Array], out: Value) -> None:
        """An op has made `out`."""

    def pulled(self, node: Value, position: int, g: Array, gradient: Array) -> None:
        """The rule for one input of `node` has turned `g` into `gradient`."""

    def swept(self, roots: Sequence[Value], gradients: Mapping[Value, Array]) -> None:
        """A sweep from `roots` has ended with these gradients at its leaves."""

    def escaped(self, value: Value, how: str) -> None:
        """The numbers of `value` have left the graph."""


@dataclass(slots=True)
class Mode:
    """Never changed once it is current: `using` makes a new one."""

    recording: bool = True
    trace: Recorder | None = None
    observer: Observer | None = None
    in_transform: bool = False
    in_rule: bool = False  # a user's rule is running on values, to be differentiated itself
    ordinary: bool = True  # recording, with neither a trace nor an observer


DEFAULT_MODE = Mode()
_mode = ContextVar("tinygrad_bp_mode", default=DEFAULT_MODE)
current_mode = _mode.get


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Change some fields of the mode for the length of a `with` block."""
    old = _mode.get()
    new = Mode(old.recording, old.trace, old.observer, old.in_transform, old.in_rule)
    for field, setting in changes.items():
        setattr(new, field, setting)
    new.ordinary = new.recording and new.trace is None and new.observer is None
    token = _mode.set(new)
    try:
        yield
    finally:
        _mode.reset(token)


def no_grad() -> AbstractContextManager[None]:
    """Record no graph inside this `with` block (or decorated function)."""
    return using(recording=False)
