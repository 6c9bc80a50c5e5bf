"""`jit`: trace a function twice, then run its program for as long as nothing it read changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from threading import RLock
from types import MethodType
from typing import Any, overload

import numpy as np

from ..core.arrays import Array, as_array
from ..core.modes import DEFAULT_MODE, current_mode
from ..core.tree import is_numbers, tree_map
from ..core.value import Value
from .binding import Binding
from .executable import Executable, check_backend, runs_to_repay_native
from .graph import TraceError
from .source import listing
from .trace import Trace
from .watch import Fact, Watch

MAX_PROGRAMS = 32
_CALLS_TO_COME = 8  # "auto" expects this many more calls for each one so far


class _Entry:
    """A traced call. It becomes executable once a second trace has agreed with it."""

    def __init__(self, binding: Binding, watch: Watch) -> None:
        self.binding, self.watch = binding, watch
        self.executable: Executable | None = None
        self.calls_until_native = float("inf")


class Jitted:
    """A function that `jit` has compiled. `traces` counts the calls that were traced."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        check_backend(backend)
        if not callable(function):
            raise TypeError(f"jit takes a function, got {type(function).__name__}")
        update_wrapper(self, function, updated=())
        self._function, self._backend = function, backend
        self._entries: dict[Hashable, tuple[_Entry, ...]] = {}
        self._latest: _Entry | None = None
        self._written: list[Fact] = []  # what the latest trace changed, as it left it
        self._counters: dict[Hashable, Any] = {}  # places, with their holders
        self._lock = RLock()
        self.traces = 0

    @property
    def source(self) -> str:
        """The program of the latest call, as NumPy code."""
        if self._latest is None:
            raise RuntimeError("there is no source yet: call the function first")
        executable = self._latest.executable or Executable(self._latest.binding.program)
        name = getattr(self._function, "__name__", "")
        return listing(executable.program, name if name.isidentifier() else "program")

    @property
    def backend(self) -> str:
        """Where the program of the latest call runs: "numpy" or "native"."""
        executable = self._latest and self._latest.executable
        return executable.backend if executable else self._backend.replace("auto", "numpy")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...] | str:
        name = getattr(self, "__qualname__", "")
        by_name = getattr(inspect.getmodule(self._function), name, None) is self
        return name if by_name else (Jitted, (self._function, self._backend))

    def __repr__(self) -> str:
        return f"jit({getattr(self._function, '__name__', self._function)})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if mode is not DEFAULT_MODE and (mode.trace or mode.observer or mode.in_transform):
            return self._function(*args, **kwargs)  # whoever is watching needs to see the ops
        inputs: list[Array] = []
        values: list[Value] = []
        statics: list[Any] = []
        described = _describe((args, kwargs) if kwargs else args, inputs, values, statics)
        key = mode.recording, not kwargs, described
        for value in values:
            if value._op is not None:  # its graph is new at each call
                return self._function(*args, **kwargs)
        for entry in self._entries.get(key, ()):
            executable = entry.executable
            if executable and entry.watch.holds() and entry.binding.read(values, inputs):
                self._latest = entry
                entry.calls_until_native -= 1
                if entry.calls_until_native < 0:
                    entry.calls_until_native = float("inf")
                    executable.use("native")
                return entry.binding.finish(values, executable(inputs))
        with self._lock:
            return self._trace(key, args, kwargs, values, statics)

    def _trace(
        self, key: Hashable, args: Any, kwargs: Any, values: list[Value], statics: list[Any]
    ) -> Any:
        entries = [entry for entry in self._entries.get(key, ()) if entry.watch.holds()]
        first = next((entry for entry in entries if entry.binding.read(values, [])), None)
        roots = [self._function, *statics]
        before = Watch(roots)
        random_state = before.random_state()
        as_left = {fact.place for fact in self._written if fact.holds()}
        self.traces += 1
        trace = Trace()
        with trace.recording():
            named = zip(_parameter_names(self._function, len(args)), args, strict=True)
            args = [_traced(trace, name, arg) for name, arg in named]
            kwargs = {name: _traced(trace, name, arg) for name, arg in kwargs.items()}
            result = self._function(*args, **kwargs)
            binding = Binding(trace, values, result, before.reached)
        outputs = binding.traced_outputs()

        if first is not None and not first.binding.agrees_with(binding):
            del self._entries[key]  # or a later trace might agree with it by chance
            raise _impure("did different work on its first two calls")
        if first is not None and before.random_state() != random_state:
            raise _impure("draws random numbers")
        entry = _Entry(binding, Watch([*roots, *trace.ops, *binding.outer_values]))
        self._note_counters(before, entry.watch, as_left)
        entry.watch.ignore(self._counters)
        self._keep(key, entry, first, entries)
        return binding.finish(values, outputs)

    def _keep(
        self, key: Hashable, entry: _Entry, first: _Entry | None, others: Sequence[_Entry]
    ) -> None:
        if first is not None:
            executable = Executable(entry.binding.program)
            executable.use(self._backend.replace("auto", "numpy"))
            if self._backend == "auto":
                entry.calls_until_native = runs_to_repay_native(executable.program) / _CALLS_TO_COME
            entry.executable = executable
        self._entries.pop(key, None)
        self._entries[key] = (entry, *(other for other in others if other is not first))[:4]
        while sum(map(len, self._entries.values())) > MAX_PROGRAMS:
            del self._entries[next(iter(self._entries))]
        self._latest = entry

    def _note_counters(self, before: Watch, after: Watch, as_left: set[Hashable]) -> None:
        """What the function itself keeps changing, such as a log, is no reason to trace again."""
        changed = before.changed()
        self._counters |= {place: changed[place] for place in changed.keys() & as_left}
        self._written = [fact for fact in after.facts if fact.place in changed]
        for entries in self._entries.values() if changed else ():
            for entry in entries:
                entry.watch.ignore(self._counters)


@overload
def jit(f: Callable[..., Any], backend: str = "auto") -> Jitted: ...
@overload
def jit(*, backend: str = "auto") -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(f: Callable[..., Any] | None = None, backend: str = "auto") -> Any:
    """Compile `f`: a function of arrays and values, or a whole training step.

    The first two calls with given shapes run `f` and trace it. Later ones run the program, so
    they repeat changes to values and optimizers but no other side effect. Ints, bools and strings
    are compiled in. A change to them, or to anything else that `f` reads, brings a new trace.

    `backend` is "numpy", "native" (needs llvmlite), or "auto", which goes native once `f` has
    been called often enough to repay compiling.
    """
    return partial(jit, backend=backend) if f is None else Jitted(f, backend)


def _impure(problem: str) -> TraceError:
    return TraceError(
        f"jit cannot compile a function that {problem}: a program would freeze its random numbers "
        "and counters. Pass what changes as an array or a float argument, or drop jit"
    )


def _describe(items: Any, inputs: list[Array], values: list[Value], statics: list[Any]) -> Hashable:
    """What a program may assume about these arguments. Sorts their leaves into the three lists."""
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is np.ndarray:
            inputs.append(item)
            key.append((item.shape, item.dtype))
        elif kind is float:
            inputs.append(np.float64(item))
            key.append(kind)
        elif _is_traced(item):
            inputs.append(as_array(item))
            key.append((kind, inputs[-1].shape, inputs[-1].dtype))
        elif isinstance(item, Value):
            position = next((at for at, seen in enumerate(values) if seen is item), len(values))
            values.append(item)
            key.append((Value, position, item._tracked))
        elif isinstance(item, list | tuple):
            key.append((kind, _describe(item, inputs, values, statics)))
        elif isinstance(item, dict):
            key.append((kind, tuple(item), _describe(item.values(), inputs, values, statics)))
        elif item is None or isinstance(item, int | str | np.generic | np.dtype | range | slice):
            key.append((kind, repr(item)))
        else:
            statics.append(item)  # the entry's watch keeps it alive, so its id stays its own
            key.append((id(item.__self__), item.__func__) if kind is MethodType else id(item))
    return tuple(key)


def _is_traced(item: Any) -> bool:
    return isinstance(item, np.ndarray | float | np.floating) or is_numbers(item)


def _traced(trace: Trace, name: str, argument: Any) -> Any:
    def leaf(item: Any) -> Any:
        if not _is_traced(item):
            return item
        array = as_array(item)
        return trace.argument(item if type(item) in (float, np.ndarray) else array, name)

    return tree_map(leaf, argument, is_numbers)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names: list[str] = []
    with suppress(ValueError):  # some compiled functions have no signature
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                names.append(parameter.name)
    return (names + ["x"] * count)[:count]
