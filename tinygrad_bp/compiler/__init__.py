"""Trace a function into a flat program, simplify it, and run it on NumPy or as machine code."""

from .graph import TraceError
from .jit import Jitted, jit

__all__ = ["Jitted", "TraceError", "jit"]
