"""The built-in ops. Importing a module registers its ops and NumPy functions."""

from . import activations, constant, elementwise, indexing, linalg, products, reductions, shapes

__all__ = [
    "activations",
    "constant",
    "elementwise",
    "indexing",
    "linalg",
    "products",
    "reductions",
    "shapes",
]
