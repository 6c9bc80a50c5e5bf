"""The functions in HIPS autograd."""

from functools import partial
from types import SimpleNamespace

import autograd
import autograd.numpy
import numpy as np
from autograd.scipy.special import logsumexp

XP = SimpleNamespace(**vars(autograd.numpy), logsumexp=logsumexp)


def derivative(problem):
    function, point = problem.prepare(XP, np.asarray)
    if problem.transform == "jacobian":  # autograd.jacobian would take a sweep for each row
        along = autograd.make_jvp(function)(point)
        return lambda: np.stack([along(unit)[1] for unit in np.eye(len(point))], axis=1)
    return partial(getattr(autograd, problem.transform)(function), point)
