"""Layers, costs, training and checkpoints."""

from .checkpoint import load, save
from .costs import (
    binary_cross_entropy,
    mse_loss,
    quadratic_cost,
    sigmoid_cross_entropy,
    softmax_cross_entropy,
)
from .history import History
from .labels import accuracy, one_hot
from .layers import MLP, Linear, Module, Sequential, deltas
from .training import DivergedError, fit

__all__ = [
    "MLP",
    "DivergedError",
    "History",
    "Linear",
    "Module",
    "Sequential",
    "accuracy",
    "binary_cross_entropy",
    "deltas",
    "fit",
    "load",
    "mse_loss",
    "one_hot",
    "quadratic_cost",
    "save",
    "sigmoid_cross_entropy",
    "softmax_cross_entropy",
]
