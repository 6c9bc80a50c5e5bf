"""The table of functions in docs/numpy.md comes from the registry. Run this file to renew it."""

import re
from pathlib import Path

import numpy as np

from tinygrad_bp import Op
from tinygrad_bp.core.registry import NO_GRADIENT, NUMPY, numpy_name

PAGE = Path(__file__).resolve().parent.parent / "docs" / "numpy.md"
TABLE = re.compile(r"(?s)(<!-- From the registry.*?-->\n).*?(<!-- End of the table -->)")
KINDS = {
    "elementwise": "Elementwise",
    "reductions": "Reductions",
    "indexing": "Picking and sorting",
    "shapes": "Shapes",
    "products": "Products",
    "linalg": "Linear algebra",
    "constant": "Shapes",
}


def kind(function):
    target = getattr(NUMPY[function], "__wrapped__", NUMPY[function])
    module = (target.rules[0] if isinstance(target, Op) else target).__module__
    if getattr(target, "elementwise", False):
        return "Elementwise"
    return KINDS[module.removeprefix("tinygrad_bp.ops.")]


def renewed(page):
    # NumPy 2.0 lacks unstack, and indexing has no name.
    rows = {title: set() for title in KINDS.values()} | {"Shapes": {"np.unstack"}}
    for function in NUMPY.keys() - {np.ndarray.__getitem__}:
        rows[kind(function)].add(numpy_name(function))
    rows["Without a gradient"] = set(map(numpy_name, NO_GRADIENT))
    lines = ["", "| Kind | Functions of `np` |", "|---|---|"]
    for title, names in rows.items():
        listed = ", ".join(f"`{name.removeprefix('np.')}`" for name in sorted(names))
        lines.append(f"| {title} | {listed} |")
    return TABLE.sub(lambda found: found[1] + "\n".join(lines) + "\n\n" + found[2], page)


def test_the_table_of_functions_is_current():
    page = PAGE.read_text("utf-8")
    assert TABLE.search(page)
    assert page == renewed(page), "run: python tests/test_numpy_page.py"


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text("utf-8")), "utf-8")
