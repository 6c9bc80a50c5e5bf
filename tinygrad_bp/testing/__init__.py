"""Property tests for ops, and Hypothesis strategies. Needs the `testing` extra."""

from ..extras import import_extra

import_extra("hypothesis", "testing")

from .properties import check_op  # noqa: E402
from .strategies import Problem, arrays, broadcastable_shapes, mlps, shapes, values  # noqa: E402

__all__ = ["Problem", "arrays", "broadcastable_shapes", "check_op", "mlps", "shapes", "values"]
