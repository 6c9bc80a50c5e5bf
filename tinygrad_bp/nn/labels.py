"""Class labels: encoding them and scoring against them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..core.arrays import Array, Traced, as_array, require
from ..core.value import plain


def label_mask(labels: Array, classes: int) -> Array:
    """For each label, a row of booleans that is true at its class alone."""
    mask = labels[..., None] == np.arange(classes)
    message = f"labels must be whole numbers from 0 to {classes - 1}"
    valid = np.count_nonzero(mask) == labels.size
    if not isinstance(valid, Traced) and not valid:
        message += f", got {np.ravel(labels)[~mask.any(axis=-1).ravel()][0]}"
    require(valid, message)
    return mask


def one_hot(labels: Any, classes: int | None = None, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """A row for each label, with 1 at its class. `classes` defaults to the largest label + 1."""
    labels = as_array(plain(labels))
    if classes is None:
        classes = int(labels[np.isfinite(labels)].max(initial=0)) + 1
    if not isinstance(classes, int | np.integer) or classes < 1:
        raise ValueError(f"classes must be a positive integer, got {classes!r}")
    return label_mask(labels, classes).astype(dtype)  # type: ignore[no-any-return]


def accuracy(outputs: Any, labels: Any) -> float:
    """The share of rows whose largest output is at the label. Labels may be one-hot rows.

    A single output is read as the probability of class 1. A row with a NaN counts as wrong.
    """
    outputs, labels = as_array(plain(outputs)), as_array(plain(labels))
    if not outputs.size:
        raise ValueError("accuracy needs at least one sample")
    if outputs.ndim == 1 and labels.shape == outputs.shape:
        outputs = outputs[:, None]
    if labels.shape == outputs.shape:
        labels = labels[..., 0] if outputs.shape[-1:] == (1,) else _marked_class(labels)
    elif labels.shape == (*outputs.shape[:-1], 1):
        labels = labels[..., 0]
    if not outputs.ndim or labels.shape != outputs.shape[:-1]:
        raise ValueError(f"outputs of shape {outputs.shape} do not match labels of {labels.shape}")
    single = outputs.shape[-1] == 1
    label_mask(labels, 2 if single else outputs.shape[-1])
    if single:
        require(
            ~((outputs < 0) | (outputs > 1)).any(),
            "a single output must be a probability; apply sigmoid to logits",
        )
    predicted = outputs[..., 0] > 0.5 if single else outputs.argmax(axis=-1)
    return ((predicted == labels) & ~np.isnan(outputs).any(axis=-1)).mean().item()  # type: ignore[no-any-return]


def _marked_class(rows: Array) -> Array:
    marks = rows == rows.max(axis=-1, keepdims=True)
    require((marks.sum(axis=-1) == 1).all(), "each row of labels must mark exactly one class")
    return rows.argmax(axis=-1)
