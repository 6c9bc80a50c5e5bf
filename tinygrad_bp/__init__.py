"""Reverse-mode automatic differentiation for NumPy, small enough to read."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import datasets, nn, ops, optim, viz
from .check.anomaly import AnomalyError, detect_anomaly
from .check.gradcheck import gradcheck
from .check.report import Culprit, Report
from .compiler import Jitted, TraceError, jit
from .core.modes import no_grad
from .core.op import Op, RuleError, op
from .core.transforms import grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp
from .core.value import Value
from .ops.activations import log_sigmoid, log_softmax, logsumexp, relu, sigmoid, softmax, softplus

if TYPE_CHECKING:
    from . import testing as testing
else:

    def __getattr__(name):
        if name == "testing":  # it needs Hypothesis, so it is loaded on first use
            return import_module(".testing", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AnomalyError",
    "Culprit",
    "Jitted",
    "Op",
    "Report",
    "RuleError",
    "TraceError",
    "Value",
    "datasets",
    "detect_anomaly",
    "grad",
    "gradcheck",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "nn",
    "no_grad",
    "op",
    "ops",
    "optim",
    "relu",
    "sigmoid",
    "softmax",
    "softplus",
    "value_and_grad",
    "viz",
    "vjp",
]
