"""Fit a damped oscillation with scipy, and find the uncertainty of each parameter.

The model is ordinary NumPy code. `jacobian` gives scipy exact derivatives of the residuals, and
the same matrix at the optimum gives the covariance of the parameters.
"""

import numpy as np
from scipy.optimize import least_squares

from tinygrad_bp import jacobian

TRUTH = {"amplitude": 2.0, "decay": 0.3, "frequency": 1.5, "phase": 0.7, "offset": -0.5}


def model(params, t):
    amplitude, decay, frequency, phase, offset = params
    return amplitude * np.exp(-decay * t) * np.cos(frequency * t + phase) + offset


def main():
    t = np.linspace(0, 10, 10_000)
    measured = model(TRUTH.values(), t) + np.random.default_rng(0).normal(0, 0.2, t.shape)

    def residuals(params):
        return model(params, t) - measured

    # The Jacobian has 10,000 rows, but takes one sweep for each of its five columns.
    fit = least_squares(residuals, x0=[1.0, 0.1, 1.3, 0.0, 0.0], jac=jacobian(residuals))

    noise_variance = np.sum(fit.fun**2) / (len(t) - len(fit.x))
    covariance = noise_variance * np.linalg.inv(fit.jac.T @ fit.jac)
    errors = np.sqrt(np.diag(covariance))

    for (name, true), found, error in zip(TRUTH.items(), fit.x, errors, strict=True):
        print(f"{name:10} {found:8.4f} ± {error:.4f}   (true: {true})")
        assert abs(found - true) < 4 * error
    print(f"noise      {np.sqrt(noise_variance):8.4f}            (true: 0.2)")


if __name__ == "__main__":
    main()
