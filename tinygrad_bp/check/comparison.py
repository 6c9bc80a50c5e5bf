"""Setting claimed gradients against differences: which lines to probe, and what they prove."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array
from .differences import EPS, RESOLVED, Line, Slopes, central_differences, measure
from .report import Curve, Row, Status
from .subjects import Subject

MOST_ELEMENTS = 2000  # past this many, or this much work, tensors get random directions
MOST_WORK = 5e7
SAMPLED = 4  # elements of such a tensor that are measured all the same
PRECISION = 2e-7  # a rule may hold a constant rounded to float32
COARSE = 0.05  # an uncertainty past this share of the gradient proves nothing

AGREES, ROUNDING, EDGE, KINK, WRONG = range(5)
_REASONS = {
    ROUNDING: "f jumps here, or its rounding error is too large to measure the slope",
    EDGE: "f is undefined on one side of this point, or its slope is infinite",
    KINK: "the point is on a kink: the slopes on its two sides differ",
}


class Comparison:
    """The gradients of `subject`, for a few weightings of its outputs.

    The first weighting is the plain sum. The last few are random, one for each band of output
    sizes, so that a large output cannot drown a small one.
    """

    def __init__(self, subject: Subject, rng: np.random.Generator, also: Sequence[Array] = ()):
        self.subject, self.rng = subject, rng
        self.finite = np.isfinite(subject.out)
        self.all_finite = bool(self.finite.all())
        out = np.where(self.finite, subject.out, 0)
        random = [np.zeros(0)][:0]
        for band in _bands(out) if subject.linear else ():
            random.append(np.zeros(out.size))
            random[-1][band] = self.direction(len(band))
        self.weights = np.array([np.ones(out.size), *also, *random]) * self.finite
        self.banded = slice(-len(random), None)
        self.scale = abs(self.weights).max(axis=1, initial=0)
        self.noise = subject.eps / 2 * _norm(self.weights * out) + 1e-300
        pulled = [subject.pull(weights) for weights in self.weights]
        self.claims = [
            np.array([np.ravel(gradients[at]) for gradients in pulled], np.float64).T
            for at in range(len(subject.point))
        ]
        self.sizes = [_finite(abs(claims / self.scale)).max(initial=0) for claims in self.claims]
        elements = sum(x.size for x in subject.point)
        self.each = elements <= MOST_ELEMENTS and elements * subject.work <= MOST_WORK
        self.failed = False

    def direction(self, size: int) -> Array:
        """Random numbers, none of them small, and at least one negative."""
        signs = np.where(self.rng.random(size) < 0.5, -1, 1)
        signs[:1] = -1
        return signs * self.rng.uniform(0.5, 1, size)

    def inputs(self) -> Iterator[Input]:
        return (Input(self, position) for position in range(len(self.claims)))


class Input:
    """The check of one input. Its arrays have the axes (element, weighting)."""

    def __init__(self, comparison: Comparison, position: int) -> None:
        self.comparison, self.position = comparison, position
        self.x = comparison.subject.point[position]
        self.flat = np.ravel(self.x)
        self.claimed, self.size = comparison.claims[position], comparison.sizes[position]
        self.numeric = np.full(self.claimed.shape, np.nan)
        self.error = self.numeric.copy()
        self.verdicts = np.zeros(self.claimed.shape, np.int8)
        self.measured = np.zeros(self.x.size, bool)
        self.overall, self.directions = AGREES, 0
        movable = np.flatnonzero(np.isfinite(self.flat))  # such as beside a logit of -inf
        if comparison.each or len(movable) <= 2 * SAMPLED:
            self.check_elements(movable)
        else:
            self.check_directions(movable)
        self.verdict = max(self.overall, int(self.verdicts.max(initial=AGREES)))

    def line(self, elements: Array, direction: Array) -> Line:
        comparison, x = self.comparison, self.flat[elements]
        subject, claimed = comparison.subject, self.claimed[elements]
        where = slice(None) if len(elements) == self.x.size else elements

        def change(step: float) -> Array:
            moved = self.flat.copy()
            moved[where] = x + step * direction
            try:
                out = subject.evaluate(self.position, moved.reshape(self.x.shape))
            except (ValueError, ArithmeticError, AssertionError):  # the step left f's domain
                out = None
            if out is None or out.shape != subject.out.shape:
                return np.full(len(comparison.weights), np.nan)
            out -= subject.out  # before the sum, so that unmoved outputs add no rounding error
            return comparison.weights @ (
                out if comparison.all_finite else np.where(comparison.finite, out, 0)
            )

        sizes = abs(x)
        longest = 0.3 * max(sizes.max(), 1)
        shortest = max(1e-15 * np.where(sizes > 0, sizes, 1e-6).min(), 1e-305)
        noise = comparison.noise + EPS * _norm(_finite(claimed.T * x))  # x itself is rounded
        return Line(change, longest, shortest, direction @ claimed, noise, 1e-6 * comparison.scale)

    def judge(self, found: Slopes, claimed: Array, precision: float) -> Array:
        """The verdict on each line and weighting."""
        comparison = self.comparison
        slope, error, scale = abs(found.slope), found.error, comparison.scale
        # Rules round too. One that subtracts numbers near 1 cannot be exact where little is left.
        leftover = scale * EPS * np.where(slope <= error, 64, 4 * min(self.size, 1))
        wrong = abs(found.slope - claimed) > error + precision * slope + leftover
        kink = (found.jump > 0) & (error > 1e-5 * slope + 1e-10 * self.size * scale)
        known = found.flat | (error < RESOLVED * slope + 1e-6 * scale)
        wrong = np.where(np.isfinite(claimed), wrong, known & ~kink & comparison.all_finite)
        # A gradient that is zero to within rounding has no size to measure the error against.
        largest = max(1, *comparison.sizes)
        vanishes = (self.size < 1e-11 * largest) & (error < 1e-6 * largest * scale)
        coarse = (error > COARSE * self.size * scale) & ~vanishes & ~(found.flat & (claimed == 0))
        verdicts = np.select(
            [kink, np.isinf(error + claimed * 0) | ~np.isfinite(claimed), coarse],
            [KINK, EDGE, ROUNDING],
        )
        verdicts[:, : comparison.banded.start] = AGREES  # the bands measure more finely
        return np.where(wrong, WRONG, verdicts)

    def check_elements(self, elements: Array) -> None:
        elements = elements[~self.measured[elements]]
        for start in range(0, len(elements), 50):
            batch = elements[start : start + 50]
            lines = [self.line(element, np.ones(1)) for element in batch[:, None]]
            found = measure(lines, PRECISION / 2, thorough=not self.comparison.failed)
            self.numeric[batch], self.error[batch] = found.slope, found.error
            self.verdicts[batch] = self.judge(found, self.claimed[batch], PRECISION)
            self.measured[batch] = True
            self.comparison.failed |= bool((self.verdicts[batch] == WRONG).any())

    def check_group(self, elements: Array, *, thorough: bool) -> tuple[int, int]:
        """The verdict along one random direction: to PRECISION, and to the last digit."""
        line = self.line(elements, self.comparison.direction(len(elements)))
        found = measure([line], 1e-11, thorough=thorough)
        usual, strict = (self.judge(found, line.claimed[None], p).max() for p in (PRECISION, 0))
        return usual, strict

    def check_directions(self, movable: Array) -> None:
        """One direction for each band of gradient sizes; on a doubt, narrow down to elements."""
        rng = self.comparison.rng
        sizes = _finite(abs(self.claimed[movable]), np.finfo(float).max).max(axis=1)
        self.check_elements(np.union1d(rng.choice(movable, SAMPLED - 1), movable[sizes.argmax()]))
        for band in _bands(sizes):
            if self.verdicts.max() == WRONG:
                break
            self.directions += 1
            # A sum hides one element's small error, so even a slight gap is followed up.
            usual, strict = self.check_group(movable[band], thorough=True)
            self.overall = max(self.overall, usual)
            if strict > ROUNDING and strict >= self.verdicts.max():
                self.check_elements(np.unique(rng.choice(movable[band], 4 * SAMPLED)))
                if self.verdicts.max() < strict:
                    self.narrow(movable[band], strict)
        if self.verdicts.max() == WRONG:  # more of them, to show the pattern
            self.check_elements(np.unique(rng.choice(movable, 4 * SAMPLED)))

    def narrow(self, elements: Array, verdict: int) -> None:
        """Find elements that earn `verdict`, by halving."""
        pending = np.array_split(elements, 2)
        for _ in range(3 * math.ceil(math.log2(len(elements) + 1))):
            if not pending:
                break
            group = pending.pop()
            if len(group) <= SAMPLED:
                self.check_elements(group)
            elif self.check_group(group, thorough=False)[1] >= verdict:
                pending += np.array_split(group, 2)

    def worst(self) -> tuple[int, int] | None:
        """The element and weighting that tell the most, preferring the plain sum."""
        telling = self.measured[:, None] & (self.verdicts == self.verdicts.max(initial=AGREES))
        if not telling.any():
            return None
        weighting = int(telling.any(axis=0).argmax())
        gaps = _finite(abs(self.claimed - self.numeric)[:, weighting], np.inf)
        return int(np.where(telling[:, weighting], gaps, -1).argmax()), weighting

    def row(self, name: str) -> Row:
        element, weighting = self.worst() or (None, 0)
        weights = self.comparison.weights[weighting]
        unit = weights[0] if len(weights) == 1 and weights[0] else 1  # a scalar's own gradient

        def shaped(array: Array) -> Any:
            return array.reshape(self.x.shape)

        method = "every element"
        if self.comparison.each is False and len(self.flat) > 2 * SAMPLED:
            method = f"random directions, {self.measured.sum()} elements"
        status: Status = "inconclusive" if self.verdict in _REASONS else "pass"
        return Row(
            name=name,
            status="fail" if self.verdict == WRONG else status,
            method=method,
            analytic=shaped(self.claimed[:, weighting] / unit),
            numeric=shaped(self.numeric[:, weighting] / unit),
            uncertainty=shaped(self.error[:, weighting] / abs(unit)),
            wrong=shaped((self.verdicts == WRONG).any(axis=1)),
            weights=weights / unit,
            worst=None
            if element is None
            else tuple(map(int, np.unravel_index(element, self.x.shape))),
            reason=_REASONS.get(self.verdict, ""),
        )

    def curve(self) -> Curve | None:
        """Plain central differences at the worst element, at every step size."""
        if (worst := self.worst()) is None:
            return None
        element, weighting = worst
        steps, slopes = central_differences(self.line(np.array([element]), np.ones(1)))
        weights = self.comparison.weights[weighting]
        unit = weights[0] if len(weights) == 1 and weights[0] else 1
        return Curve(steps, slopes[:, weighting] / unit)


def _bands(numbers: Array) -> list[Array]:
    """The indices of `numbers` in a few groups of like size, largest first and zeros last."""
    sizes = np.log10(abs(numbers))
    nonzero = sizes[numbers != 0]
    top, span = (nonzero.max(), np.ptp(nonzero)) if nonzero.size else (0, 0)
    band = np.where(numbers == 0, 5, (top - sizes) // max(3, span / 4.99))
    return [found for at in range(6) if len(found := np.flatnonzero(band == at))]


def _finite(x: Array, otherwise: float = 0) -> Array:
    return np.where(np.isfinite(x), x, otherwise)


def _norm(rows: Array) -> Array:
    """The length of each row, where the squares might overflow or vanish."""
    largest = abs(rows).max(axis=1, initial=1e-300)
    return largest * np.linalg.norm(rows / largest[:, None], axis=1)
