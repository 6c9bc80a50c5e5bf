"""Gradients and Hessians of the same source text, here and in JAX or PyTorch if installed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tinygrad_bp import grad, hessian

# Each takes a NumPy-like module and a 3 x 3 matrix.
FUNCTIONS = {
    "network": lambda xp, a: xp.mean(xp.tanh(xp.tanh(a @ a.T) @ a[0] + a[1]) ** 2),
    "mixture": lambda xp, a: xp.log(xp.sum(xp.exp(-((a[:, None] - a) ** 2).sum(-1)), 1)).sum(),
    "ufuncs": lambda xp, a: xp.sum(
        xp.arctan2(a, a.T + 3) * xp.hypot(a, a[0])
        + xp.logaddexp(a, a.T**2) ** xp.cos(a) / xp.cosh(a)
    ),
    "selection": lambda xp, a: xp.sum(
        xp.where(a > 0, a**3, xp.expm1(a)) * xp.maximum(a, a[0] + 0.1) + xp.clip(a, -0.5, 0.5) ** 2
    ),
    "scans": lambda xp, a: xp.sum(xp.cumprod(a, 1) * xp.cumsum(a, 0)) + xp.prod(xp.diff(a)),
    "indexing": lambda xp, a: xp.sum(a[[0, 0, 2], [1, 1, 0]] ** 3 * xp.diag(xp.tril(a @ a))),
    "shapes": lambda xp, a: xp.sum(
        xp.sin(xp.concatenate([a, xp.roll(a, 1, 0)]) * xp.tile(xp.swapaxes(a, 0, 1), (2, 1)))
    ),
    "einsum": lambda xp, a: xp.einsum("ij,jk,ki,ii->", a, a, xp.outer(a[0], a[1]), a),
    "solve": lambda xp, a: xp.linalg.norm(xp.linalg.solve(a, a[0] ** 2) @ xp.linalg.inv(a)),
    "determinants": lambda xp, a: xp.linalg.det(a) * xp.linalg.slogdet(a @ a)[1],
    "cholesky": lambda xp, a: xp.sum(xp.sin(xp.linalg.cholesky(a @ a.T))),
}
POINT = np.random.default_rng(0).normal(size=(3, 3)) + np.diag([2, -2, 2])
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


def agree(f, gradient, second):
    assert_allclose(grad(lambda a: f(np, a))(POINT), gradient, rtol=1e-10, atol=1e-12)
    assert_allclose(hessian(lambda a: f(np, a))(POINT), second, rtol=1e-10, atol=1e-12)


@each_function
def test_against_pytorch(f):
    torch = pytest.importorskip("torch")
    derivatives = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
    agree(f, *(d(lambda a: f(torch, a), torch.tensor(POINT)).numpy() for d in derivatives))


@each_function
def test_against_jax(f):
    jax = pytest.importorskip("jax")
    jax.config.update("jax_enable_x64", True)
    gradient = jax.grad(lambda a: f(jax.numpy, a))
    agree(f, *jax.jit(lambda a: (gradient(a), jax.jacfwd(gradient)(a)))(POINT))
