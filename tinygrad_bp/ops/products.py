"""Matrix products. Contractions come down to `matmul`, and so to BLAS, or to `vecdot`."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from functools import lru_cache
from string import ascii_letters
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..core.arrays import Array, Shape
from ..core.op import op
from ..core.registry import implements
from .reductions import refuse
from .shapes import hollow, operand, reshape, transpose

Term = tuple[Array, list[Hashable]]  # an operand, and a label for each of its axes


def _rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _dense(g: Array) -> Array:
    """The gradient of a sum is a broadcast view, which NumPy would multiply without BLAS."""
    return g.copy() if type(g) is np.ndarray and 0 in g.strides else g


def _stacked(a: Array, b: Array) -> Array:
    return a * b if a.shape[-1] == 1 else a @ b  # matmul is slow at outer products


def _matmul_by_left(g: Array, out: Array, a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return g * b if a.ndim == 1 else g[..., None] * b
    if b.ndim == 2:
        return _dense(g) @ b.T
    return (b @ g[..., None])[..., 0] if a.ndim == 1 else _stacked(_dense(g), b.mT)


def _matmul_by_right(g: Array, out: Array, a: Array, b: Array) -> Array:
    g = _dense(g)
    if b.ndim == 1:
        return g * a if a.ndim == 1 else g.ravel() @ _rows(a)
    if a.ndim == 1:
        return a[:, None] * g[..., None, :]
    return _rows(a).T @ _rows(g) if b.ndim == 2 else _stacked(a.mT, g)


op(_matmul_by_left, _matmul_by_right, broadcasts=True, numpy=np.matmul)(operator.matmul)


@op(
    lambda g, out, a, b: g[..., None] * b,
    lambda g, out, a, b: g[..., None] * a,
    broadcasts=True,
    numpy=np.vecdot,
)
def vecdot(a: Array, b: Array) -> Array:
    if not np.ndim(a) or np.shape(a)[-1:] != np.shape(b)[-1:]:
        raise ValueError(f"the last axes of shapes {np.shape(a)} and {np.shape(b)} do not match")
    if type(a) is type(b) is np.ndarray:
        return np.einsum("...i,...i", a, b)
    return (a * b).sum(axis=-1)


@implements(np.tensordot)
def _tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = operand(a), operand(b)
    of_a, of_b = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim)
    if [a.shape[at] for at in of_a] != [b.shape[at] for at in of_b]:
        raise ValueError(
            f"shapes {a.shape} and {b.shape} do not match along axes {of_a} and {of_b}"
        )
    left: list[Hashable] = list(range(a.ndim))
    right: list[Hashable] = [
        of_a[of_b.index(at)] if at in of_b else a.ndim + at for at in range(b.ndim)
    ]
    return _contract((a, left), (b, right), set(left) ^ set(right))[0]


@implements(np.dot)
def _dot(a: Array, b: Array, out: None = None) -> Array:
    refuse("dot", out=out)
    a, b = operand(a), operand(b)
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements(np.inner)
def _inner(a: Array, b: Array) -> Array:
    a, b = operand(a), operand(b)
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def _outer(a: Array, b: Array, out: None = None) -> Array:
    refuse("outer", out=out)
    return operand(a).ravel()[:, None] * operand(b).ravel()


implements(np.vdot)(lambda a, b: operand(a).ravel() @ operand(b).ravel())


@implements(np.einsum)
def _einsum(*args: Any, optimize: Any = False, dtype: Any = None) -> Array:
    subscripts, operands = (args[0], args[1:]) if isinstance(args[0], str) else _spelled(args)
    arrays = [operand(x) if dtype is None else operand(x).astype(dtype) for x in operands]
    common = np.result_type(*[x.dtype for x in arrays])
    labels, sizes, result, path = _plan(subscripts, tuple([x.shape for x in arrays]))
    terms = [
        _distinct(x if x.dtype == common else x.astype(common), own, sizes)
        for x, own in zip(arrays, labels, strict=True)
    ]
    for step in path:
        chosen = [terms.pop(at) for at in sorted(step, reverse=True)]
        while len(chosen) > 1:
            left, right = chosen.pop(), chosen.pop()
            needed = {*result, *(label for _, own in terms + chosen for label in own)}
            chosen.append(_contract(left, right, needed))
        terms += chosen
    array, own = _summed(terms[0], set(result))
    if own == result and all(array is not x for x in operands):
        return array
    return array.transpose([own.index(label) for label in result])


@lru_cache(maxsize=256)
def _plan(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[Any, ...]:
    """The labels of each operand, their lengths, those of the result, and an order of products."""
    path = np.einsum_path(subscripts, *map(hollow, shapes), optimize="greedy")[0][1:]  # checks too
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    labels = [_labels(text, len(x)) for text, x in zip(given.split(","), shapes, strict=True)]
    sizes: dict[Hashable, int] = {}
    for shape, own in zip(shapes, labels, strict=True):
        pairs = set(zip(own, shape, strict=True))
        if len(pairs) > len(set(own)):
            raise ValueError(f"np.einsum: the repeated axes of shape {shape} differ in length")
        sizes.update((label, n) for label, n in pairs if sizes.get(label, 1) == 1)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    batch_axes = sum(isinstance(label, int) for label in sizes)
    if batch_axes and "..." not in wanted:
        raise ValueError(f"np.einsum: the output of {subscripts!r} has no '...' for the batch axes")
    return labels, sizes, _labels(wanted, len(wanted.replace("...", "")) + batch_axes), path


def _spelled(args: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """einsum's other form, with a list of axis numbers after each operand, as a string."""

    def text(axes: Sequence[Any]) -> str:
        return "".join("..." if axis is ... else ascii_letters.swapcase()[axis] for axis in axes)

    output = f"->{text(args[-1])}" if len(args) % 2 else ""
    return ",".join(map(text, args[1::2])) + output, args[: len(args) // 2 * 2 : 2]


def _labels(text: str, ndim: int) -> list[Hashable]:
    """The letters of `text`, with the axes of an ellipsis counted from the right."""
    before, dots, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - ndim if dots else 0, 0), *after]


def _distinct(x: Array, labels: list[Hashable], sizes: dict[Hashable, int]) -> Term:
    """The term with each label once, and without the axes that only broadcast."""
    if len(set(labels)) == len(labels) and x.shape == tuple(map(sizes.get, labels)):
        return x, labels
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            x = np.diagonal(x, 0, first, second)
            labels = [own for at, own in enumerate(labels) if at not in (first, second)] + [label]
    kept = [label for label, size in zip(labels, x.shape, strict=True) if size == sizes[label]]
    return (x if kept == labels else x.reshape([sizes[label] for label in kept])), kept


def _summed(term: Term, needed: set[Hashable]) -> Term:
    x, labels = term
    if needed.issuperset(labels):
        return term
    axes = tuple(at for at, label in enumerate(labels) if label not in needed)
    return x.sum(axis=axes), [label for label in labels if label in needed]


def _contract(left: Term, right: Term, needed: set[Hashable]) -> Term:
    """Multiply two terms, and sum over the labels that are not `needed`."""
    a, of_a = _summed(left, needed.union(right[1]))
    b, of_b = _summed(right, needed.union(left[1]))
    for_a, for_b, multiply, shape, labels = _layout(
        tuple(of_a), tuple(of_b), a.shape + b.shape, frozenset(needed)
    )
    return _arranged(multiply(_arranged(a, *for_a), _arranged(b, *for_b)), None, shape), [*labels]


@lru_cache(maxsize=256)
def _layout(
    of_a: tuple[Hashable, ...], of_b: tuple[Hashable, ...], lengths: Shape, needed: frozenset[Any]
) -> tuple[Any, ...]:
    """How to arrange two terms as stacks of matrices, and what their product then holds."""
    sizes = dict(zip(of_a + of_b, lengths, strict=True))
    batch = [label for label in of_a if label in of_b and label in needed]
    inner = [label for label in of_a if label in of_b and label not in needed]
    rows = [label for label in of_a if label not in of_b]
    columns = [label for label in of_b if label not in of_a]

    def as_matrices(own: tuple[Hashable, ...], *groups: list[Hashable]) -> tuple[Any, Shape]:
        axes = tuple(own.index(label) for group in groups for label in group)
        shape = tuple(math.prod(sizes[label] for label in group) for group in groups[not batch :])
        return None if list(axes) == sorted(axes) else axes, shape

    labels = batch + rows + columns
    if batch and inner and not rows and not columns:
        shape = tuple(sizes[label] for label in batch)
        return (
            as_matrices(of_a, batch, inner),
            as_matrices(of_b, batch, inner),
            vecdot,
            shape,
            batch,
        )
    return (
        as_matrices(of_a, batch, rows, inner),
        as_matrices(of_b, batch, inner, columns),
        operator.matmul if inner else operator.mul,
        tuple(sizes[label] for label in labels),
        labels,
    )


def _arranged(x: Array, axes: tuple[int, ...] | None, shape: Shape) -> Array:
    x = x if axes is None else transpose(x, axes=axes)
    return x if x.shape == shape else reshape(x, shape=shape)
