"""Running contenders, each in its own process, and printing what they measured."""

import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from .measure import Measurement


@dataclass
class Contender:
    name: str
    library: str  # it is `function` in the module in_<library>
    function: str
    options: dict = field(default_factory=dict)

    @property
    def ours(self):
        return self.library == "tinygrad_bp"


@dataclass
class Ratio:
    """How many times faster `ours` is than the fastest of `others`."""

    title: str
    ours: str
    others: list
    targets: dict  # by workload

    def of(self, row):
        if not all(name in row for name in [self.ours, *self.others]):
            return None
        return min(row[name].amount for name in self.others) / row[self.ours].amount

    def cell(self, workload, row):
        if (ratio := self.of(row)) is None:
            return ""
        if (target := self.targets.get(workload)) is None:
            return f"{ratio:.2f}×"
        return f"{ratio:.2f}× ({'meets' if ratio >= target else '**misses**'} {target:.3g}×)"


class Bench:
    """One run: what was chosen on the command line, and what went wrong."""

    def __init__(self, options):
        self.options, self.faults = options, []

    def chosen(self, workloads):
        names = self.options.workloads or workloads
        return {name: workload for name, workload in workloads.items() if name in names}

    def measure(self, method, contenders, workloads):
        """Measurements by workload and contender. One with a wrong result is left out."""
        workloads = self.chosen(workloads)
        rows = {name: {} for name in workloads}
        only = self.options.only
        # Peers go first, since the first result is the one that the others must match.
        contenders = [
            contender
            for contender in sorted(contenders, key=lambda contender: contender.ours)
            if workloads and (not only or any(word in contender.name for word in only))
        ]
        # A shared machine has slow spells that outlast a process, so contenders take turns.
        for contender in contenders * (1 if method == "plain" else self.options.turns):
            found = self._run(method, contender, workloads)
            for name, row in rows.items():
                self.enter(row, contender.name, found.get(name), f"{method} of {name}")
        return {name: row for name, row in rows.items() if row}

    def _run(self, method, contender, workloads):
        if method != "whole_run":
            return self._process(method, contender, workloads)
        found = {}
        for name, workload in workloads.items():
            times = []
            while not times or (sum(times) < 3 and len(times) < 5 and not self.options.quick):
                start = perf_counter()
                found |= self._process(method, contender, {name: workload})
                times.append(perf_counter() - start)
            if name in found:
                found[name].amount = min(times)
        return found

    def _process(self, method, contender, workloads):
        job = (method, contender.library, contender.function, contender.options, workloads)
        command = [sys.executable, "-m", "benchmarks.measure", *["--quick"] * self.options.quick]
        done = subprocess.run(command, input=pickle.dumps(job), stdout=subprocess.PIPE)
        found = {} if done.returncode else pickle.loads(done.stdout)
        return {name: Measurement(**fields) for name, fields in found.items()}

    def enter(self, row, name, found, what):
        """Put a measurement in its row, or note what is wrong with it."""
        expected = next((other.result for other in row.values() if other.result), None)
        if found is None:
            self.faults.append(f"{name} failed on {what}")
        elif expected and found.result and not agree(found.result, expected):
            self.faults.append(f"{name} got a different result on {what}")
        elif name not in row or found.amount < row[name].amount:
            row[name] = found


def agree(found, expected):
    return len(found) == len(expected) and all(
        np.shape(ours) == np.shape(theirs)
        and np.linalg.norm(ours - theirs)
        <= (1e-8 if ours.dtype == theirs.dtype == np.float64 else 1e-2) * np.linalg.norm(theirs)
        for ours, theirs in zip(found, expected, strict=True)
    )


def figure(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def show(title, rows, contenders, ratios=(), amount=lambda found: found.amount * 1e6):
    """Print measurements, by default in microseconds, and the ratios between them."""
    names = [one.name for one in contenders if any(one.name in row for row in rows.values())]
    ratios = [ratio for ratio in ratios if any(map(ratio.of, rows.values()))]
    lines = [
        [workload]
        + [figure(amount(row[name])) if name in row else "failed" for name in names]
        + [ratio.cell(workload, row) for ratio in ratios]
        for workload, row in rows.items()
    ]
    table(title, ["", *names, *(ratio.title for ratio in ratios)], lines)


def table(title, header, lines):
    if lines:
        print(f"\n### {title}\n")
        for cells in [header, ["---"] + ["--:"] * (len(header) - 1), *lines]:
            print(f"| {' | '.join(cells)} |", flush=True)
