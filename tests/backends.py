"""Marks that run a test on each back end. The native one is skipped without llvmlite."""

from importlib.util import find_spec

import pytest

needs_llvmlite = pytest.mark.skipif(find_spec("llvmlite") is None, reason="needs llvmlite")
_COMPILED = ["numpy", pytest.param("native", marks=needs_llvmlite)]

compiled_backends = pytest.mark.parametrize("backend", _COMPILED)
all_backends = pytest.mark.parametrize("backend", ["eager", *_COMPILED])
