"""NIST's nonlinear regression sets: scipy and `jacobian` reach the certified results."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy import arctan, cos, exp, pi, sin
from numpy.testing import assert_allclose

from tinygrad_bp import jacobian


def rational(degree):
    def model(b, x):
        powers = x[:, None] ** np.arange(degree + 1)
        return powers @ b[: degree + 1] / (1 + powers[:, 1:] @ b[degree + 1 :])

    return model


def peaks(b, x):
    return b[0] * exp(-b[1] * x) + sum(
        h * exp(-(((x - at) / w) ** 2)) for h, at, w in (b[2:5], b[5:])
    )


def cycles(b, x):
    waves = [(12, b[1], b[2]), b[3:6], b[6:]]
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves)


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": peaks,
    "Hahn1 Thurber": rational(3),
    "Kirby2": rational(2),
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: exp(-np.outer(x, b[1::2])) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
SETS = {name: model for names, model in MODELS.items() for name in names.split()}


@pytest.mark.parametrize("name", SETS)
def test_certified_parameters_and_standard_deviations(name, real_data):
    least_squares = pytest.importorskip("scipy.optimize").least_squares
    text = Path(real_data, "nist", f"{name}.dat").read_text()
    _, start, certified, deviations = np.loadtxt(re.findall(r"(?m)^ +b\d+ = (.*)", text)).T
    noise = float(re.search(r"Residual Standard Deviation: +(\S+)", text)[1])
    y, *xs = np.loadtxt(text.splitlines()[60:]).T

    def residuals(b):
        return SETS[name](b, *xs) - (np.log(y) if name == "Nelson" else y)

    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    fit = least_squares(residuals, start, jacobian(residuals), method="lm", max_nfev=5000, **tight)
    assert_allclose(fit.x, certified, rtol=1e-6)
    # The deviations are a function of the Jacobian, so they certify its every column.
    triangle = np.linalg.qr(jacobian(residuals)(certified), mode="r")
    assert_allclose(noise * np.linalg.norm(np.linalg.inv(triangle), axis=1), deviations, rtol=1e-7)
