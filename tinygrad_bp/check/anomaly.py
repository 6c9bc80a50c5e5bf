"""`detect_anomaly`: where a NaN or an infinity came from.

One that is made and then left behind, as in the branch that `where` does not select, is no
fault. So each is only traced at first, element by element, and raises when it gets somewhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from ..core.arrays import Array
from ..core.modes import Observer, using
from ..core.op import Op
from ..core.value import Value, plain
from .subjects import users_line

CLEAN = np.iinfo(np.int64).max  # in place of an origin's number; the least number is the first


class AnomalyError(RuntimeError, FloatingPointError):
    """A NaN or an infinity got into a result or a gradient. `op` made it, at `place`."""

    def __init__(self, message: str, op: str = "", place: str = "") -> None:
        super().__init__(message)
        self.op, self.place = op, place


class Origin(NamedTuple):
    op: str
    place: str
    story: str


class Trail(NamedTuple):
    """For each element of an array, the number of the origin of its NaN or infinity."""

    numbers: Array
    origins: dict[int, Origin]

    def first(self) -> Origin:
        return self.origins[int(self.numbers.min())]


class Detector(Observer):
    def __init__(self) -> None:
        self.serial = count()
        # By the index of a value, so that nothing here keeps a graph alive.
        self.places: dict[int, str] = {}
        self.trails: dict[int, Trail] = {}
        self.gradient_trails: dict[int, Trail] = {}
        self.unused: dict[int, Origin] = {}

    def applied(self, op: Op, inputs: Sequence[Any], arrays: Sequence[Array], out: Value) -> None:
        place = self.places[out._index] = users_line()
        finalize(out, self.forget, out._index)
        for x in inputs:
            if isinstance(x, Value):
                self.unused.pop(x._index, None)
        if (bad := _bad(out)) is None:
            return
        sources = []
        for position, (x, array) in enumerate(zip(inputs, arrays, strict=True)):
            if (given := _bad(array)) is not None:
                trail = self.trails.get(x._index) if isinstance(x, Value) else None
                name = f" ({x.name})" if isinstance(x, Value) and x.name else ""
                story = f"op {op.name!r} was given {_kind(array)} as input {position}{name}"
                trail = trail or self.follow(given, [], True, Origin(op.name, place, story))
                if op.selects is not None:
                    chosen = op.selects(arrays[0], position)
                    trail = trail._replace(numbers=np.where(chosen, trail.numbers, CLEAN))
                sources.append(trail)
        own = Origin(op.name, place, f"op {op.name!r} made {_kind(out)}{_sample(op, arrays, bad)}")
        trail = self.trails[out._index] = self.follow(bad, sources, op.elementwise, own)
        self.unused[out._index] = trail.first()

    def pulled(self, node: Value, position: int, g: Array, gradient: Array) -> None:
        if (bad := _bad(gradient)) is None:
            return
        op: Any = node._op
        inherited = self.gradient_trails.get(node._index)
        story = f"the rule for input {position} of op {op.name!r} made {_kind(gradient)}"
        for x in (*node._inputs, node):
            if isinstance(x, Value) and x._index in self.trails:
                cause = self.trails[x._index].first()
                story += f" (after {cause.story}, at {cause.place})"
                break
        own = Origin(op.name, self.places.get(node._index, "a line outside this block"), story)
        parent = node._inputs[position]._index
        aligned = op.elementwise and bad.shape == node.shape
        trail = self.follow(bad, [inherited] if inherited else [], aligned, own)
        if earlier := self.gradient_trails.get(parent):
            trail = Trail(
                np.minimum(trail.numbers, earlier.numbers), trail.origins | earlier.origins
            )
        self.gradient_trails[parent] = trail

    def follow(self, bad: Array, sources: Sequence[Trail], aligned: bool, own: Origin) -> Trail:
        """The trail of the `bad` elements: from `sources` where it can be, else from `own`."""
        numbers = np.full(bad.shape, number := next(self.serial))
        origins = {number: own}
        for source in sources:
            numbers = np.minimum(numbers, source.numbers if aligned else source.numbers.min())
            origins |= source.origins
        return Trail(np.where(bad, numbers, CLEAN), {n: origins[n] for n in np.unique(numbers)})

    def swept(self, roots: Sequence[Value], gradients: Mapping[Value, Array]) -> None:
        trails, self.gradient_trails = self.gradient_trails, {}
        for root in roots:
            self.escaped(root, "the result")
        for leaf, gradient in gradients.items():
            if _bad(gradient) is not None:
                story = "a gradient was not finite to begin with, or overflowed in a sum"
                trail = trails.get(leaf._index)
                origin = trail.first() if trail else Origin("", users_line(), story)
                raise self.error(origin, f"the gradient of {leaf.name or 'an input'}")

    def escaped(self, value: Value, how: str) -> None:
        if value._index in self.trails and _bad(value) is not None:
            raise self.error(self.trails[value._index].first(), how)

    def error(self, origin: Origin, reached: str) -> AnomalyError:
        self.unused.clear()  # if the caller handles this, leaving the block must not repeat it
        return AnomalyError(f"{origin.story}, at {origin.place}; it reached {reached}", *origin[:2])

    def forget(self, index: int) -> None:
        del self.places[index]
        self.trails.pop(index, None)


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Inside this `with` block, raise `AnomalyError` for a NaN or an infinity that matters.

    It names the op that made the number and the line that called the op. A number matters
    once it is in a value that is differentiated, is read (`.item()`, `.data`), or is still unused
    when the block ends, or once it is in the gradient of a leaf.
    """
    detector = Detector()
    with using(observer=detector):
        yield
    if detector.unused:
        raise detector.error(next(iter(detector.unused.values())), "a result")


def _bad(x: Array) -> Array:
    """Which elements are not finite, or None if all are."""
    finite = np.isfinite(plain(x))
    return None if finite.all() else ~finite


def _kind(x: Array) -> str:
    return "a NaN" if np.isnan(plain(x)).any() else "an infinity"


def _sample(op: Op, arrays: Sequence[Array], bad: Array) -> str:
    """The numbers from which an elementwise op made its first bad element."""
    if not op.elementwise:
        return ""
    for x in arrays:
        bad = bad & np.isfinite(x)
    firsts = [f"{np.broadcast_to(x, bad.shape)[bad][0]:g}" for x in arrays if bad.any()]
    return f" from {' and '.join(firsts)}"
