"""The scalar graphs in micrograd."""

from functools import partial

from micrograd.engine import Value


def scalars(graph):
    return partial(graph, Value)
