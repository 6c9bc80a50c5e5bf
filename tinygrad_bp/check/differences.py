"""Slopes by finite differences, each with an estimate of its own error.

No step size suits every function, so each line is probed on a ladder of shrinking steps. Three
neighbouring rungs make a *window*. A smooth function fits their six samples almost exactly, so
what is left over measures all that spoils a difference: truncation, a kink, rounding. The
window that leaves the least gives the slope.

Arrays here have the axes (rung or window, line, weighting of the outputs).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array

EPS = float(np.finfo(np.float64).eps)
RATIO = 3.7  # between rungs; not a round number, so that periodic functions do not alias
SAFETY = 4.0  # an error bound is this many times the largest residual seen
RESOLVED = 1e-2  # a slope known to this share of its size is more than noise

# Weights that take three values of J + a h + b h³ to J, the jump between the one-sided slopes.
_TO_JUMP = np.linalg.inv(RATIO ** -np.outer([0, 1, 2], [0, 1, 3]).astype(float))[0]


class Line(NamedTuple):
    """A path through the point under test, and what the gradient claims along it."""

    change: Callable[[float], Array]  # of each weighted sum of the outputs, after a step
    longest: float
    shortest: float
    claimed: Array
    noise: Array  # the least rounding error that a change can have
    grain: Array  # a staircase with steps under this is rounding, and no feature of the function


class Slopes(NamedTuple):
    slope: Array
    error: Array
    step: Array  # the shortest of the window
    jump: Array  # between the one-sided slopes, where that lasts down to the rounding error
    flat: Array  # no step in the window changed the outputs at all

    @property
    def resolved(self) -> Array:
        return self.error < RESOLVED * abs(self.slope)

    def excludes(self, slope: Array, error: Array = 0) -> Array:
        return abs(self.slope - slope) > self.error + error


class Ladder:
    """The samples taken so far along some lines."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        self.claimed = np.array([line.claimed for line in lines])
        self.noise = np.array([line.noise for line in lines])
        longest, shortest = np.array([(line.longest, line.shortest) for line in lines]).T
        self.lengths = 1 + (np.log(longest) - np.log(shortest)) // np.log(RATIO)
        logs = np.log(longest) - np.log(RATIO) * np.arange(self.lengths.max())[:, None]
        self.steps = np.exp(logs)[..., None]
        self.changes = np.full((2, len(self.steps), *self.claimed.shape), np.nan)
        self.rungs = 0

    def descend(self, active: Array) -> None:
        """Sample the next rung of the `active` lines."""
        for at in np.flatnonzero(active).tolist():
            change, step = self.lines[at].change, self.steps[self.rungs, at, 0]
            self.changes[:, self.rungs, at] = change(step), change(-step)
        self.rungs += 1

    def windows(self) -> Slopes:
        """What each window makes of the slope."""
        steps, (up, down) = self.steps[: self.rungs], self.changes[:, : self.rungs]
        central, bend = (up - down) / (2 * steps), (up + down) / steps
        richardson = central[1:] + (central[1:] - central[:-1]) / (RATIO**2 - 1)
        gap = richardson[1:] - richardson[:-1]
        slope = richardson[1:] + gap / (RATIO**4 - 1)
        jump = _TO_JUMP[0] * bend[:-2] + _TO_JUMP[1] * bend[1:-1] + _TO_JUMP[2] * bend[2:]
        residual = np.maximum(abs(gap), abs(jump)) * steps[2:]
        usable = np.isfinite(residual + slope)
        # One residual may be small by luck, but noise seen at a finer step is present here too.
        noise = np.fmax.accumulate(np.where(usable, residual, 0)[::-1])[::-1]
        error = SAFETY * (np.maximum(noise, self.noise) / steps[2:] + EPS * abs(slope))
        return Slopes(
            slope=np.where(usable, slope, np.nan),
            error=np.where(usable, error, np.inf),
            step=np.broadcast_to(steps[2:], slope.shape),
            jump=jump,
            flat=(slope == 0) & (residual == 0),
        )

    def best(self) -> Slopes:
        """The window with the least error, for each line and weighting."""
        windows = self.windows()
        # Steps that leap over a steep feature see next to no slope, and so next to no error.
        steepest = np.where(windows.resolved, abs(windows.slope), 0)
        finer = np.maximum.accumulate(steepest[::-1])[::-1]
        leaps = ~windows.resolved & (finer > 2 * windows.error + abs(windows.slope))
        found = _pick(windows, np.where(leaps, np.inf, windows.error).argmin(axis=0))
        jump = windows.jump
        steady = abs(jump[1:] - jump[:-1]) < 0.01 * abs(jump[1:])
        lasting = steady[1:] & steady[:-1] & (abs(jump[2:]) <= found.error)
        return found._replace(jump=np.where(lasting, abs(jump[2:]), 0).max(axis=0, initial=0))

    def second_opinion(self, found: Slopes) -> Slopes:
        """`found`, after ruling out two ways in which a window can be both tidy and wrong."""
        # A feature can be so slight that only the short steps notice it.
        windows = self.windows()
        notices = (windows.step < found.step) & ~windows.excludes(self.claimed)
        notices &= found.excludes(self.claimed, 10 * windows.error)
        finer = _pick(windows, np.where(notices, windows.error, np.inf).argmin(axis=0))
        found = merge(notices.any(axis=0), finer._replace(jump=found.jump), found)
        # To steps under its grain, a term that was rounded looks constant, and shows no noise.
        doubted = found.excludes(self.claimed) | (found.flat & windows.resolved.any(axis=0))
        for _ in range(3):  # several terms may each have a grain
            stairs = np.zeros(doubted.shape)
            for at, weighting in np.argwhere(doubted):
                stairs[at, weighting] = self._stair(at, weighting, found)
            if not stairs.any():
                break
            self.noise = self.noise + stairs
            found = merge(stairs > 0, self.best(), found)
            doubted = (stairs > 0) & found.excludes(self.claimed)
        return found

    def _stair(self, at: int, weighting: int, found: Slopes) -> float:
        """The height of a rounding step that hides part of the slope, or 0 if there is none.

        Where the samples first leave the slope that was found, a kink or a bend goes on at a
        new slope. A stair goes on at the old one.
        """
        line, steps = self.lines[at], self.steps[:, at, 0]
        slope, noise = found.slope[at, weighting], SAFETY * self.noise[at, weighting]
        up, down = self.changes[:, :, at, weighting]

        def stray(up: Array, down: Array, step: Array) -> Array:
            # Taking both sides together leaves out the curvature, if there can be any.
            return (up - down) / 2 - slope * step if slope else np.fmax(abs(up), abs(down))

        strays = stray(up, down, steps)
        dispute = abs(line.claimed[weighting] - slope) * steps * (slope != 0)
        rungs = np.flatnonzero(abs(strays) > np.maximum(noise, dispute / 4))
        rungs = rungs[steps[rungs] > found.step[at, weighting]]
        if not len(rungs):
            return 0
        height = strays[rungs[-1]]
        one_of_many = line.claimed[weighting] != 0 and abs(height) < 1e-3 * np.nanmax(abs(up))
        if abs(height) > line.grain[weighting] and not one_of_many:
            return 0
        least = np.clip(10 * noise / abs(height), 1e-6, 0.1)  # any less would drown in noise
        for nudge in (least, -least):
            step = steps[rungs[-1]] * (1 + nudge)
            again = stray(line.change(step), line.change(-step), step)[weighting]
            if again == height or abs(again - height) + noise / 4 < 0.1 * abs(nudge * height):
                return float(abs(height))
        return 0


def measure(lines: Sequence[Line], tight: float, *, thorough: bool) -> Slopes:
    """The slopes along `lines`, to a relative error of `tight` where rounding allows.

    If `thorough`, a slope that contradicts its claim is not believed until no finer step can
    have anything to add.
    """
    ladder = Ladder(lines)
    claimed = ladder.claimed
    unsettled = np.ones(claimed.shape, bool)
    found = Slopes(claimed, claimed, claimed, claimed, unsettled)  # all to be replaced
    while (active := unsettled.any(axis=1) & (ladder.rungs < ladder.lengths)).any():
        ladder.descend(active)
        if ladder.rungs < 3:
            continue
        found = merge(unsettled, ladder.best(), found)
        gap = abs(found.slope - claimed)
        finest = SAFETY * ladder.noise / ladder.steps[ladder.rungs - 1] * RATIO
        settled = (found.error <= tight * abs(found.slope)) | (found.error <= finest)
        if thorough:
            settled = np.where(gap <= found.error, settled, finest > 1e3 * gap)
        unsettled = unsettled & ~settled
    return ladder.second_opinion(found)


def central_differences(line: Line) -> tuple[Array, Array]:
    """The steps of the whole ladder, and the plain central difference at each."""
    ladder = Ladder([line._replace(shortest=max(line.shortest, line.longest * 1e-30))])
    for _ in ladder.steps:
        ladder.descend([True])
    up, down = ladder.changes
    return ladder.steps[:, 0, 0], ((up - down) / (2 * ladder.steps))[:, 0]


def merge(where: Array, new: Slopes, old: Slopes) -> Slopes:
    return Slopes(*(np.where(where, *pair) for pair in zip(new, old, strict=True)))


def _pick(windows: Slopes, chosen: Array) -> Slopes:
    index = (chosen, *np.indices(chosen.shape, sparse=True))
    return Slopes(*(field[index] for field in windows))
