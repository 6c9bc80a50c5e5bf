"""Setting claimed gradients against differences: which lines to probe, and what they prove."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array
from .differences import EPS, RATIO, RESOLVED, Line, Slopes, central_differences, measure
from .report import Curve, Row, Status
from .subjects import Subject

MOST_ELEMENTS = 2000  # past this many, or this much work, tensors get random directions
MOST_WORK = 5e7
SAMPLED = 4  # elements of such a tensor that are measured all the same
PRECISION = 2e-7  # a rule may hold a constant rounded to float32
COARSE = 0.05  # an uncertainty past this share of the gradient proves nothing

AGREES, ROUNDING, EDGE, KINK, UNDEFINED, WRONG = range(6)
_REASONS = {
    ROUNDING: "f jumps here, or its rounding error is too large to measure the slope",
    EDGE: "f is undefined on one side of this point, or its slope is infinite",
    KINK: "the point is on a kink: the slopes on its two sides differ",
    UNDEFINED: "f is NaN or infinite at this point",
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
        out = _finite(subject.out)
        bands = _bands(out) if subject.linear else []
        random = np.zeros((len(bands), out.size))
        for weights, band in zip(random, bands, strict=True):
            weights[band] = self.direction(len(band))
        self.weights = np.array([np.ones(out.size), *also, *random]) * self.finite
        self.first_band = -len(bands)
        self.scale = abs(self.weights).max(axis=1, initial=0)
        self.noise = subject.eps / 2 * _norm(self.weights * out)
        self.claims = self.claims_of(subject)
        self.sizes = [_finite(abs(claims / self.scale)).max(initial=0) for claims in self.claims]
        self.largest = max(1, *self.sizes)
        elements = sum(x.size for x in subject.point)
        self.is_small = elements <= MOST_ELEMENTS and elements * subject.work <= MOST_WORK
        self.has_failed = False

    def claims_of(self, subject: Subject) -> list[Array]:
        """For each input, its gradients with the axes (element, weighting)."""
        pulled = zip(*map(subject.pull, self.weights), strict=True)
        return [np.array([np.ravel(x) for x in gradients], np.float64).T for gradients in pulled]

    def direction(self, size: int) -> Array:
        """Random numbers, none of them small, and at least one negative."""
        signs = np.where(self.rng.random(size) < 0.5, -1, 1)
        signs[:1] = -1
        return signs * self.rng.uniform(0.5, 1, size)

    def inputs(self) -> Iterator[Input]:
        """Check the inputs, one after another."""
        return (Input(self, position) for position in range(len(self.claims)))


class Input:
    """The check of one input. Its arrays have the axes (element, weighting)."""

    def __init__(self, comparison: Comparison, position: int) -> None:
        self.comparison, self.position = comparison, position
        self.x = comparison.subject.point[position]
        self.flat = np.ravel(self.x)
        self.claimed, self.size = comparison.claims[position], comparison.sizes[position]
        self.numeric, self.error = np.full((2, *self.claimed.shape), np.nan)
        self.verdicts = np.zeros(self.claimed.shape, np.int8)
        self.measured = np.zeros(self.x.size, bool)
        self.verdict = AGREES if comparison.all_finite else UNDEFINED
        movable = np.flatnonzero(np.isfinite(self.flat))  # a logit of -inf has no neighbours
        self.each = comparison.is_small or len(movable) <= 2 * SAMPLED
        if self.each:
            self.check_elements(movable)
        else:
            self.check_directions(movable)

    def moved(self, elements: Array, by: Array) -> Array:
        x = self.flat.copy()
        x[slice(None) if len(elements) == x.size else elements] += by
        return x.reshape(self.x.shape)

    def change(self, elements: Array, by: Array) -> Array:
        """What a move of some elements does to each weighted sum of the outputs."""
        comparison, subject = self.comparison, self.comparison.subject
        try:
            out = subject.evaluate(self.position, self.moved(elements, by))
        except (ValueError, ArithmeticError, AssertionError):  # the move left the domain
            out = None
        if out is None or out.shape != subject.out.shape:
            return np.full(len(comparison.weights), np.nan)
        out -= subject.out  # before the sum, so that unmoved outputs add no rounding error
        if not comparison.all_finite:
            out[~comparison.finite] = 0
        return comparison.weights @ out

    def line(self, elements: Array, direction: Array) -> Line:
        x, claimed = abs(self.flat[elements]), self.claimed[elements]
        return Line(
            change=lambda step: self.change(elements, step * direction),
            longest=0.3 * max(x.max(), 1),
            shortest=max(1e-15 * np.where(x > 0, x, 1e-6).min(), 1e-305),
            claimed=direction @ claimed,
            noise=self.comparison.noise + EPS * _norm(_finite(claimed.T * x)),  # x is rounded too
            grain=1e-5 * self.comparison.scale,
        )

    def judge(self, groups: Array, found: Slopes, claimed: Array, precision: float) -> Array:
        """The verdict for each weighting, on lines that moved these `groups` of elements."""
        comparison = self.comparison
        slope, error, scale = abs(found.slope), found.error, comparison.scale
        # Rules round too, which shows where the slope is zero or far below that of its neighbours.
        leftover = EPS * scale * np.where(slope <= error, 64, 4 * min(self.size, 1))
        excess = abs(found.slope - claimed) - (error + precision * slope + leftover)
        for at in np.flatnonzero(((excess > 0) & (excess < 4 * EPS * scale)).any(axis=1)):
            excess[at] -= self.saturation(groups[at])
        kink = (found.jump > 0) & (error > 1e-5 * slope + 1e-10 * self.size * scale)
        has_slope = ~kink & (found.flat | (error < RESOLVED * slope + 1e-6 * scale))
        wrong = np.where(np.isfinite(claimed), excess > 0, has_slope & comparison.all_finite)
        # A gradient that is zero to within rounding has no size to measure the error against.
        vanishes = (found.flat & (claimed == 0)) | (
            (self.size < 1e-11 * comparison.largest) & (error < 1e-6 * comparison.largest * scale)
        )
        coarse = (error > COARSE * self.size * scale) & ~vanishes
        verdicts = np.select([kink, ~np.isfinite(error + claimed), coarse], [KINK, EDGE, ROUNDING])
        verdicts[:, : comparison.first_band] = AGREES  # the bands measure more finely
        return np.where(wrong, WRONG, verdicts)

    def saturation(self, elements: Array) -> Array:
        """The rounding error of a rule such as sigmoid(z) - 1, far out in a tail.

        A rule that varies, and yet does not notice a nudge, has lost its last digits. How much
        it lost is set by the slopes nearer to the origin.
        """
        comparison, x = self.comparison, self.flat[elements]
        slope = abs(self.change(elements, -x)) / abs(x).max()

        def ignores(move: Array) -> Array:
            there = comparison.subject.at(self.position, self.moved(elements, move))
            claimed = comparison.claims_of(there)[self.position]
            return (claimed == self.claimed)[elements].mean(axis=0) > 0.5

        if not np.isfinite(slope).all():
            return 0
        return 64 * EPS * slope * (ignores(1e-11 * x) & ~ignores(-x))

    def check_elements(self, elements: Array) -> None:
        elements = elements[~self.measured[elements]]
        for start in range(0, len(elements), 50):
            batch = elements[start : start + 50]
            lines = [self.line(element, np.ones(1)) for element in batch[:, None]]
            found = measure(lines, PRECISION / 2, thorough=not self.comparison.has_failed)
            verdicts = self.judge(batch[:, None], found, self.claimed[batch], PRECISION)
            self.numeric[batch], self.error[batch] = found.slope, found.error
            self.verdicts[batch], self.measured[batch] = verdicts, True
            self.verdict = max(self.verdict, verdicts.max())
            self.comparison.has_failed |= self.verdict == WRONG

    def check_group(self, elements: Array, step: float = 0) -> tuple[int, int, float]:
        """Probe a random direction; if `step` is given, in that one window.

        Returns the verdict, the verdict to the last digit, and the step that showed a gap.
        """
        line = self.line(elements, self.comparison.direction(len(elements)))
        line = line._replace(longest=step * RATIO**2, shortest=0.9 * step) if step else line
        found = measure([line], 1e-11, thorough=not step)
        usual, strict = (self.judge([elements], found, line.claimed, p) for p in (PRECISION, 0))
        return usual.max(), strict.max(), (found.step * (strict == WRONG)).max()

    def check_directions(self, movable: Array) -> None:
        """One direction for each band of gradient sizes; on a doubt, narrow down to elements."""
        sizes = _finite(abs(self.claimed[movable]), np.finfo(float).max).max(axis=1)
        self.check_elements(movable[[sizes.argmax()]])
        self.sample(movable, SAMPLED - 1)
        for band in _bands(sizes):
            if self.verdict == WRONG:
                break
            # A sum shrinks one element's share of error, so even the slightest gap is followed up.
            usual, strict, step = self.check_group(movable[band])
            if strict > max(ROUNDING, self.verdict):
                self.narrow(movable[band], strict, step)
            self.verdict = max(self.verdict, usual)
        if self.verdict == WRONG:  # more of them, to show the pattern
            self.sample(movable, 5 * SAMPLED - int(self.measured.sum()))

    def sample(self, elements: Array, count: int) -> None:
        self.check_elements(
            self.comparison.rng.choice(elements, np.clip(count, 0, len(elements)), False)
        )

    def narrow(self, elements: Array, verdict: int, step: float) -> None:
        """Find some elements that earn `verdict`, by halving."""
        pending = np.array_split(elements, 2)
        for _ in range(2 * math.ceil(math.log2(len(elements) + 1)) + 2):
            if not pending or (self.verdicts >= verdict).any(axis=1).sum() >= SAMPLED:
                break
            group = pending.pop()
            if len(group) <= SAMPLED:
                self.check_elements(group)
            elif self.check_group(group, step)[1] >= verdict:
                pending += np.array_split(group, 2)

    def worst(self) -> tuple[int | None, int]:
        """The element and the weighting that tell the most, preferring the plain sum."""
        weighting = int((self.verdicts == WRONG).any(axis=0).argmax())
        if not self.measured.any():
            return None, weighting
        verdicts = self.verdicts.max(axis=1) * (self.verdicts[:, weighting] == WRONG)
        verdicts = verdicts if verdicts.any() else self.verdicts.max(axis=1)
        gaps = _finite(abs(self.claimed - self.numeric)[:, weighting], np.inf)
        telling = self.measured & (verdicts == verdicts.max())
        return int(np.where(telling, gaps, -1).argmax()), weighting

    def row(self, name: str) -> Row:
        element, weighting = self.worst()

        def shaped(array: Array) -> Any:
            return array.reshape(self.x.shape)

        sampled = f"random directions, {self.measured.sum()} elements"
        status: Status = "inconclusive" if self.verdict in _REASONS else "pass"
        index = None if element is None else np.unravel_index(element, self.x.shape)
        return Row(
            name=name,
            status="fail" if self.verdict == WRONG else status,
            method="every element" if self.each else sampled,
            analytic=shaped(self.claimed[:, weighting] + 0.0),  # which drops the sign of -0
            numeric=shaped(self.numeric[:, weighting]),
            uncertainty=shaped(self.error[:, weighting]),
            wrong=shaped((self.verdicts == WRONG).any(axis=1)),
            weights=self.comparison.weights[weighting],
            worst=None if index is None else tuple(map(int, index)),
            reason=_REASONS.get(self.verdict, ""),
        )

    def curve(self) -> Curve:
        """Plain central differences at the worst element, at every step size."""
        element, weighting = self.worst()
        steps, slopes = central_differences(self.line(np.array([element]), np.ones(1)))
        return Curve(steps, slopes[:, weighting])


def _bands(numbers: Array) -> list[Array]:
    """The indices of `numbers` in a few groups of like size, largest first and zeros last."""
    sizes = np.log10(abs(numbers))
    nonzero = sizes[numbers != 0]
    top, span = (nonzero.max(), np.ptp(nonzero)) if nonzero.size else (0, 0)
    band = np.where(numbers == 0, 5, np.floor((top - sizes) / max(3, span / 4.99)))
    return [found for at in range(6) if len(found := np.flatnonzero(band == at))]


def _finite(x: Array, otherwise: float = 0) -> Array:
    return np.where(np.isfinite(x), x, otherwise)


def _norm(rows: Array) -> Array:
    """The length of each row, where the squares might overflow or vanish. It is never zero."""
    largest = abs(rows).max(axis=1, initial=1e-290)
    return largest * np.maximum(np.linalg.norm(rows / largest[:, None], axis=1), 1)
