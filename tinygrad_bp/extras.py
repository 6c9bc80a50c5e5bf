"""Optional dependencies, imported when first needed."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f'this needs {package}, from the {extra} extra: run `pip install ".[{extra}]"` in a '
            f"clone of tinygrad_bp, or `pip install {package}` anywhere"
        ) from error
