"""A value's graph, drawn with Graphviz."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.arrays import Array
from ..core.value import Value

if TYPE_CHECKING:
    from graphviz import Digraph

_MAX_ELEMENTS = 4
_MAX_NEAT_EDGES = 50  # beyond this, Graphviz can take minutes over its best layout
_COLOURS = {"leaf": "#dbeafe", "result": "#ffffff", "constant": "#eeeeee", "op": "#fef3c7"}


def draw(
    value: Value, path: str | os.PathLike[str] | None = None, *, max_nodes: int = 100
) -> Digraph:
    """The graph behind `value`, with names, ops, shapes, numbers and any gradients.

    It shows inline in a notebook. With `path` it is also saved, in the format that the suffix
    names: .svg, .png, .pdf, or .dot, which needs no Graphviz program. Only the `max_nodes` values
    nearest to `value` are drawn, joined by at most twice as many inputs; a note tells of a cut.
    """
    if not isinstance(value, Value):
        raise TypeError(f"draw takes a Value, not a {type(value).__name__}")
    if max_nodes < 1:
        raise ValueError(f"max_nodes must be at least 1, got {max_nodes}")
    from .picture import Picture  # imports graphviz

    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = Picture(
        graph_attr={"rankdir": "LR", "ranksep": "0.25", **font},
        node_attr={"shape": "box", "style": "filled", **font},
        edge_attr={"arrowsize": "0.7", **font},
    )

    def add(name: str, lines: Sequence[str], kind: str, **style: str) -> None:
        graph.text_node(name, lines, fillcolor=_COLOURS[kind], **style)

    add("v0", *_describe(value, value._read()))
    names, pending, edges_left, cut = {value: "v0"}, [value], 2 * max_nodes, False
    nodes = 1
    for node in pending:  # grows as it is read, nearest first
        if node._op is None:
            continue
        op_name, whole = f"{names[node]}_op", True
        for position, (item, seen) in enumerate(zip(node._inputs, node._saved, strict=True)):
            name = names.get(item) if isinstance(item, Value) else None
            if not edges_left or (name is None and nodes >= max_nodes):
                whole = False
                break
            if name is None:
                name, nodes = f"v{nodes}", nodes + 1
                add(name, *_describe(item, seen))
                if isinstance(item, Value):
                    names[item] = name
                    pending.append(item)
            edges_left -= 1
            ordered = len(node._inputs) > 1 and node._op.name not in ("add", "multiply")
            graph.edge(name, op_name, str(position) if ordered else None)
        params = [f"{key}={_setting(setting)}" for key, setting in node._params.items()]
        style = "filled" if whole else "filled,dashed"
        add(op_name, [node._op.name, *params[:3]], "op", shape="ellipse", style=style)
        graph.edge(op_name, names[node])
        cut = cut or not whole
    if 2 * max_nodes - edges_left > _MAX_NEAT_EDGES:
        graph.attr(nslimit="2", splines="line")
    if cut:
        note = f"Cut to {nodes} values (max_nodes={max_nodes}). Dashed ops have more inputs."
        graph.attr(label=note)
    if path is not None:
        graph.save_as(os.fspath(path))
    return graph


def _describe(item: Any, seen: Array) -> tuple[list[str], str]:
    """The lines of a value's box, and its kind. `seen` is the numbers as its user saw them."""
    lines = [str(item.name)] if isinstance(item, Value) and item.name else []
    lines += [f"shape {np.shape(seen)}"] if np.ndim(seen) else []
    if not isinstance(item, Value) or not item.requires_grad:
        return [*lines, _numbers(seen)], "constant"
    lines.append(f"data {_numbers(seen)}")
    if (gradient := item._read_grad()) is not None:
        lines.append(f"grad {_numbers(gradient)}")
    return lines, "leaf" if item._op is None else "result"


def _setting(setting: Any) -> str:
    """An op's parameter in brief, with slices as they are written in an index."""
    if isinstance(setting, slice):
        ends = (setting.start, setting.stop, setting.step)
        return ":".join("" if end is None else str(end) for end in ends).removesuffix(":")
    if isinstance(setting, tuple) and len(setting) <= 8:
        return f"({', '.join(map(_setting, setting))})"
    return reprlib.repr(setting)


def _numbers(numbers: Array) -> str:
    array = np.asarray(numbers)
    shown = [f"{number:.4g}" for number in array.flat[:_MAX_ELEMENTS].tolist()]
    if array.size > _MAX_ELEMENTS:
        shown[-1] = "..."
    return f"[{', '.join(shown)}]" if array.ndim else shown[0]
