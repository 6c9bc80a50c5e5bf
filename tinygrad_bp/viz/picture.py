"""Graphviz's side of a drawing: labels that stay text, and files."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from ..extras import import_extra

graphviz = import_extra("graphviz", "plot")

_MAX_LINE = 60


def _with_install_advice(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def advised(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except graphviz.ExecutableNotFound as error:
            error.args = (
                "a picture needs the Graphviz program: run `apt install graphviz`, `brew install "
                "graphviz` or `winget install graphviz`. Saving .dot works without it.",
            )
            raise

    return advised


class Picture(graphviz.Digraph):  # type: ignore[misc, name-defined]
    """A `graphviz.Digraph` that says how to install the program when it is missing."""

    pipe = _with_install_advice(graphviz.Digraph.pipe)
    render = _with_install_advice(graphviz.Digraph.render)

    def text_node(self, name: str, lines: Sequence[str], **style: str) -> None:
        """Add a node that shows these lines as they are, whatever characters they hold."""
        label = "\\n".join(graphviz.escape(_as_text(line)) for line in lines)
        self.node(name, graphviz.nohtml(label), **style)

    def save_as(self, path: str) -> None:
        """Write one file, in the format that its suffix names."""
        suffix = os.path.splitext(path)[1].lower()
        if suffix not in (".svg", ".png", ".pdf", ".dot", ".gv"):
            raise ValueError(f"{path} names no format: end it in .svg, .png, .pdf or .dot")
        content = self.source.encode() if suffix in (".dot", ".gv") else self.pipe(suffix[1:])
        with open(path, "wb") as file:
            file.write(content)


def _as_text(line: str) -> str:
    """One short line, with no control characters and nothing that Graphviz reads as an entity."""
    line = line if len(line) <= _MAX_LINE else line[: _MAX_LINE - 3] + "..."
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line).replace("&", "&amp;")
