"""The benchmarks run, and give no time to a contender with a wrong result. Nothing is timed."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from benchmarks.networks import TINY
from benchmarks.tables import Bench, Contender

ROOT = Path(__file__).parent.parent


def test_the_command_compares_fit_with_the_hand_written_loop(tmp_path):
    chosen = ["fit", "-w", "tiny", "--only", "by hand", "ours numpy", "--quick"]
    command = [sys.executable, "-m", "benchmarks", *chosen, "--chart", tmp_path / "speed.png"]
    report = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    assert "numpy against by hand" in report
    assert (tmp_path / "speed.png").stat().st_size


def test_a_contender_that_reaches_other_weights_is_left_out(monkeypatch):
    monkeypatch.chdir(ROOT)
    bench = Bench(SimpleNamespace(workloads=None, only=None, quick=True, turns=1))
    nets = {"right": TINY, "same": TINY, "wrong": replace(TINY, lr=TINY.lr * 1.001)}
    found = bench.measure(
        "step",
        [Contender("by hand", "numpy", "learner")],
        {name: (net,) for name, net in nets.items()},
    )
    row = {}
    for name in nets:
        bench.enter(row, name, found[name]["by hand"], "tiny")
    assert list(row) == ["right", "same"]
    assert bench.faults == ["wrong got a different result on tiny"]
