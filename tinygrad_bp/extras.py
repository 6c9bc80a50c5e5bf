"""Optional dependencies, imported when first needed."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module.partition('.')[0]}: in a clone of tinygrad_bp, "
            f'run pip install ".[{extra}]"'
        ) from error
