"""Where values find their ops, and what NumPy's functions mean on a value."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from .op import Op

Function = TypeVar("Function", bound=Callable[..., Any])

BUILTIN: dict[str, Op] = {}
NUMPY: dict[Callable[..., Any], Callable[..., Any]] = {}
NO_GRADIENT: set[Callable[..., Any]] = set()  # run on the plain numbers, and return plain numbers


def implements(*numpy_functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make NumPy's functions call the decorated one whenever an argument is a value."""

    def register(function: Function) -> Function:
        function.__qualname__ = numpy_name(numpy_functions[0])  # for errors in its arguments
        NUMPY.update(dict.fromkeys(numpy_functions, function))
        return function

    return register


def numpy_name(function: Callable[..., Any]) -> str:
    """The name under which users know `function`, such as `np.linalg.solve`."""
    name = function.__name__
    if getattr(np, name, None) is function:
        return f"np.{name}"
    module = getattr(function, "__module__", None)
    return f"{module.replace('numpy', 'np')}.{name}" if module else name
