"""Time tinygrad_bp beside its peers, and print Markdown tables. Keep the machine idle.

Each contender runs in its own process, and must reach the same result as the others. A time is
the best of several long runs less the best short one, so that set-up is counted apart.
"""

import argparse
import compileall
import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

from threadpoolctl import threadpool_info

from .sections import SECTIONS, WORKLOADS
from .tables import Bench

ROOT = Path(__file__).parent.parent
CHART = ROOT / "docs" / "images" / "speed.png"
PACKAGES = ("numpy", "llvmlite", "torch", "jax", "autograd", "micrograd")


def describe_machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    print(f"- {model[1] if model else platform.machine()}, {os.cpu_count()} cores")
    for pool in threadpool_info():
        kernel = f"{pool.get('architecture')} kernel, {pool['num_threads']} threads"
        print(f"- NumPy's BLAS: {pool['internal_api']} {pool['version']}, {kernel}")
    installed = {package.name: package.version for package in distributions()}
    versions = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    print(f"- Python {platform.python_version()}, {', '.join(versions)}", flush=True)


def parse():
    listing = [f"  {name:10} {section.__doc__}" for name, section in SECTIONS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["sections:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="section", help="default: all")
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="of %(choices)s")
    add("--only", nargs="+", metavar="WORD", help="contenders so named: ours, native, scan, …")
    add("--data", metavar="DIR", help="MNIST's .gz files (default: $TINYGRAD_BP_DATA/mnist)")
    add("--chart", metavar="FILE", help="default: docs/images/speed.png, if fit runs in full")
    add("--turns", type=int, default=1, metavar="N", help="keep the best of N processes each")
    add("--quick", action="store_true", help="see that it all runs; the times mean nothing")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()}; choose from {', '.join(SECTIONS)}")
    if data := options.data or os.environ.get("TINYGRAD_BP_DATA"):
        found = sorted(Path(data).rglob("train-images-idx3-ubyte.gz"))
        if not found:
            parser.error(f"there is no train-images-idx3-ubyte.gz in {data}")
        os.environ["TINYGRAD_BP_MNIST"] = str(found[0].parent)  # for the contenders' processes
    if not (options.chart or options.workloads or options.only or options.quick):
        options.chart = CHART
    return options


def main():
    bench = Bench(parse())
    # The peers were compiled to bytecode when they were installed, and we should be too.
    compileall.compile_dir(ROOT / "tinygrad_bp", quiet=1)
    describe_machine()
    for name in bench.options.sections or SECTIONS:
        SECTIONS[name](bench)
    if bench.faults:
        raise SystemExit("\n".join(["", *bench.faults]))


if __name__ == "__main__":
    main()
