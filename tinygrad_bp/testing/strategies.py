"""Hypothesis strategies for shapes, arrays, values and small networks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import DTypeLike, NDArray

from ..core.arrays import Shape
from ..core.value import Value
from ..nn import MLP
from ..ops.activations import sigmoid

Domain = tuple[float, float]
DOMAIN: Domain = (-3, 3)


def shapes(*, max_dims: int = 3, min_side: int = 1, max_side: int = 3) -> st.SearchStrategy[Shape]:
    """Shapes, from that of a scalar up."""
    return hnp.array_shapes(min_dims=0, max_dims=max_dims, min_side=min_side, max_side=max_side)


def broadcastable_shapes(
    count: int = 2, *, max_dims: int = 3, min_side: int = 1, max_side: int = 3
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """Tuples of `count` shapes that broadcast against each other."""
    return hnp.mutually_broadcastable_shapes(
        num_shapes=count, max_dims=max_dims, min_side=min_side, max_side=max_side
    ).map(lambda drawn: drawn.input_shapes)


def arrays(
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    *,
    domain: Domain = DOMAIN,
    dtype: DTypeLike = np.float64,
) -> st.SearchStrategy[NDArray[Any]]:
    """Arrays of numbers strictly inside `domain`.

    The numbers lie on a grid of about a thousand points. So zeros and ties turn up, as they do
    in real data, but no number is so tiny that its square would vanish.
    """
    low, high = domain
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"a domain is a pair of finite numbers (low, high), got {domain}")
    step = 2.0 ** math.floor(math.log2((high - low) / 1000))
    points = st.integers(math.floor(low / step) + 1, math.ceil(high / step) - 1)
    return hnp.arrays(
        np.int64, shapes() if shape is None else shape, elements=points, fill=st.nothing()
    ).map(lambda drawn: np.asarray(drawn * step, dtype))


def values(
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    *,
    domain: Domain = DOMAIN,
    dtype: DTypeLike = np.float64,
) -> st.SearchStrategy[Value]:
    """Values that hold such numbers as `arrays` draws."""
    return arrays(shape, domain=domain, dtype=dtype).map(Value)


class Problem(NamedTuple):
    """A network, a batch of samples in rows, and targets in (0, 1)."""

    net: MLP
    x: NDArray[Any]
    y: NDArray[Any]


@st.composite
def mlps(
    draw: st.DrawFn,
    *,
    max_depth: int = 3,
    max_width: int = 5,
    max_batch: int = 4,
    activations: Sequence[Callable[[Any], Any]] = (sigmoid, np.tanh),
    output: Callable[[Any], Any] | None = sigmoid,
    dtype: DTypeLike = np.float64,
) -> Problem:
    """Networks of up to `max_depth` layers, with or without biases, each with a batch."""
    sizes = draw(st.lists(st.integers(1, max_width), min_size=2, max_size=max_depth + 1))
    activation, bias = draw(st.sampled_from(activations)), draw(st.booleans())
    net = MLP(sizes, activation=activation, output=output, bias=bias, rng=0, dtype=dtype)
    for parameter in net.parameters():
        parameter.data = draw(arrays(parameter.shape, domain=(-2, 2)))
    batch = draw(st.integers(1, max_batch))
    x = draw(arrays((batch, sizes[0]), domain=(-2, 2), dtype=dtype))
    return Problem(net, x, draw(arrays((batch, sizes[-1]), domain=(0, 1), dtype=dtype)))
