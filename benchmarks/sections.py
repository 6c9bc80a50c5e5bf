"""The sections of the report: who competes on what, and the ratio that we aim for."""

import os
import subprocess
import sys

from . import chart, functions, in_checkers, networks
from .networks import MAIN, OTHER_SHAPES, VARIATIONS
from .tables import Contender, Ratio, figure, show, table

NETWORKS = MAIN | OTHER_SHAPES | VARIATIONS
PREDICTIONS = {
    f"{name}-{rows}": (MAIN[name], rows) for name in list(MAIN)[:3] for rows in (1, 10_000)
}
WORKLOADS = [
    *NETWORKS,
    *PREDICTIONS,
    *networks.WHOLE_RUNS,
    *(in_checkers.CHECKS | in_checkers.LARGE_CHECKS),
    *(functions.GRADIENTS | functions.OBJECTIVES | functions.SCALAR_GRAPHS),
]
BACKENDS = ("eager", "numpy", "native")
TORCH, BY_HAND = Contender("PyTorch", "torch", "learner"), Contender("by hand", "numpy", "learner")
JAX = Contender("jax.jit", "jax", "learner")
SCAN = Contender("lax.scan", "jax", "learner", {"scan": True})


def ours(function, *backends):
    return [Contender(f"ours {one}", "tinygrad_bp", function, {"backend": one}) for one in backends]


def each(workloads):
    return {name: (workload,) for name, workload in workloads.items()}


def names(contenders):
    return [contender.name for contender in contenders]


def targets(for_main, for_others):
    return dict(zip(MAIN, for_main, strict=False)) | dict.fromkeys(OTHER_SHAPES, for_others)


def eager(bench):
    """An eager step against PyTorch's."""
    contenders = [*ours("learner", "eager"), TORCH, BY_HAND]
    workloads = {name: net for name, net in (MAIN | OTHER_SHAPES).items() if not net.full_batch}
    ratio = Ratio("against PyTorch", "ours eager", ["PyTorch"], targets([2, 2, 1.5, 1.2], 1.5))
    rows = bench.measure("step", contenders, each(workloads))
    show("An eager step on one batch, µs", rows, contenders, [ratio])


def fit(bench):
    """`fit` on both compiled back ends against every peer, and the chart."""
    peers, products = [BY_HAND, TORCH, JAX, SCAN], Contender("products alone", "numpy", "products")
    mine = ours("learner", "numpy", "native")
    rows = bench.measure("fit", [*peers, products, *mine], each(NETWORKS))
    lines = [[name, str(NETWORKS[name]), figure(NETWORKS[name].flops / 1e6)] for name in rows]
    table("The networks", ["", "layers, batch, dtype", "MFLOP a step"], lines)
    show("A step of `fit` on shuffled batches, µs", rows, [*mine, *peers, products])
    native = {name: 2 for name, net in NETWORKS.items() if net.flops < 2e6}
    native |= {"tiny": 5, "small": 2.5, "medium": 1.3}
    ratios = [
        Ratio("numpy against by hand", "ours numpy", ["by hand"], targets([2, 1.4, 1.1, 1], 1.4)),
        Ratio("native against the fastest peer", "ours native", names(peers), native),
        Ratio("native against numpy", "ours native", ["ours numpy"], dict.fromkeys(NETWORKS, 1)),
        Ratio("native against the products", "ours native", [products.name], {"large": 1 / 1.1}),
    ]
    if any(ratio.of(row) for ratio in ratios for row in rows.values()):
        show("How many times faster `fit` is", rows, [], ratios)
    title = "Tracing and compiling in the first call, ms (we aim at 250 or less)"
    show(title, rows, [*mine, JAX, SCAN], amount=lambda found: found.setup * 1e3)
    if bench.options.chart and (main := {name: rows[name] for name in MAIN if name in rows}):
        chart.save(bench.options.chart, main, names(mine), names(peers))


def processes(bench):
    """The 3-4-1 run and Nielsen's 30 epochs, from starting Python to its exit."""
    peers, runs = [BY_HAND, TORCH, SCAN], dict(networks.WHOLE_RUNS)
    if "TINYGRAD_BP_MNIST" not in os.environ:
        print("\nNielsen's run needs the MNIST files: pass --data.")
        del runs["nielsen"]
    if bench.options.quick:
        runs = {name: (net, 1) for name, (net, _) in runs.items()}
    contenders = [*ours("learner", "auto"), *peers]
    ratio = Ratio("against the fastest peer", "ours auto", names(peers), dict.fromkeys(runs, 2))
    rows = bench.measure("whole_run", contenders, runs)
    show("Whole processes, s", rows, contenders, [ratio], lambda found: found.amount)


def calls(bench):
    """One call of a compiled step, and of `jit(value_and_grad(f))`, against jax.jit."""
    steps = {name: NETWORKS[name] for name in ("tiny", "small", "odd")}
    for title, method, function, workloads in (
        ("A call of a `jit` step", "step", "learner", steps),
        ("`jit(value_and_grad(f))`, NumPy in and out", "call", "objective", functions.OBJECTIVES),
    ):
        peer = Contender("jax.jit", "jax", function)
        contenders = [*ours(function, "numpy", "native", "auto"), peer]
        ratios = [
            Ratio(f"{one} against jax.jit", f"ours {one}", [peer.name], dict.fromkeys(workloads, 2))
            for one in ("native", "auto")
        ]
        show(f"{title}, µs", bench.measure(method, contenders, each(workloads)), contenders, ratios)


def predict(bench):
    """Prediction on one row and on 10,000."""
    peers = [Contender(peer.name, peer.library, "predictor") for peer in (BY_HAND, TORCH, JAX)]
    contenders = [*ours("predictor", *BACKENDS), *peers]
    ratio = Ratio("native against the fastest peer", "ours native", names(peers), {})
    rows = bench.measure("prediction", contenders, PREDICTIONS)
    show("Prediction, by network and number of rows, µs", rows, contenders, [ratio])


def gradients(bench):
    """Derivatives of ordinary NumPy functions."""
    libraries = {"autograd": "autograd", "PyTorch": "torch", "jax.jit": "jax"}
    peers = [Contender(name, library, "derivative") for name, library in libraries.items()]
    contenders = [*ours("derivative", *BACKENDS), *peers]
    aims = {name: problem.target for name, problem in functions.GRADIENTS.items()}
    ratios = [
        Ratio("eager against autograd", "ours eager", ["autograd"], aims),
        Ratio("native against the fastest peer", "ours native", names(peers), {}),
    ]
    rows = bench.measure("call", contenders, each(functions.GRADIENTS))
    show("Derivatives of NumPy functions, µs", rows, contenders, ratios)


def scalars(bench):
    """Graphs of scalars against micrograd's."""
    graphs = functions.SCALAR_GRAPHS
    contenders = [
        Contender("ours eager", "tinygrad_bp", "scalars"),
        Contender("micrograd", "micrograd", "scalars"),
    ]
    ratio = Ratio("against micrograd", "ours eager", ["micrograd"], dict.fromkeys(graphs, 1))
    rows = bench.measure("call", contenders, each(graphs))
    show("Scalar graphs, forward and backward, µs", rows, contenders, [ratio])


def footprint(bench):
    """Import time, memory, and how backward grows with a loop over elements."""
    if bench.options.workloads:
        return
    timer = "import numpy, time; t = time.perf_counter(); import tinygrad_bp\n"
    command = [sys.executable, "-c", timer + "print(time.perf_counter() - t)"]
    seconds = min(float(subprocess.check_output(command)) for _ in range(5))
    lines = [["Import on top of NumPy, ms", f"{seconds * 1e3:.0f}", "under 50"]]

    loop = [Contender("ours eager", "tinygrad_bp", "element_loop")]
    rows = bench.measure("call", loop, {"short": (500,), "long": (4000,)})
    if len(rows) == 2:
        growth = rows["long"]["ours eager"].amount / rows["short"]["ours eager"].amount
        lines.append(["Backward through 8× the elements, read one by one", f"{growth:.1f}×", "8×"])

    steps = 1000 if bench.options.quick else 100_000
    for title, function, workload, form, aim in (
        (f"Objects kept after {steps:,} steps", "objects_kept", (MAIN["tiny"], steps), ",", "flat"),
        (
            "Peak of `fit` beside its data",
            "share_of_data",
            (MAIN["small"], 20_000),
            ".1%",
            "no copy",
        ),
    ):
        for row in bench.measure("plain", ours(function, *BACKENDS), {title: workload}).values():
            lines += [[f"{title}, {name}", f"{row[name].amount:{form}}", aim] for name in row]
    table("Footprint", ["", "measured", "aim"], lines)


def checker(bench):
    """`gradcheck` against PyTorch's."""
    mine = [Contender("ours", "checkers", "ours")]
    peers = [
        Contender(name, "checkers", "pytorch", {"fast_mode": fast})
        for name, fast in (("PyTorch", False), ("PyTorch, fast mode", True))
    ]
    for title, contenders, checks in (
        ("Checking 23,860 parameters, s", mine + peers, in_checkers.CHECKS),
        ("Checking a million parameters, s", mine, in_checkers.LARGE_CHECKS),
    ):
        rows = bench.measure("once", contenders, checks)
        show(title, rows, contenders, amount=lambda found: found.amount)


SECTIONS = {
    section.__name__: section
    for section in (eager, fit, processes, calls, predict, gradients, scalars, footprint, checker)
}
