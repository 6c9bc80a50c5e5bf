"""Machine code for a traced program, through LLVM. It knows kinds of node, and no op.

`plan` fuses nodes into steps, `layout` places their arrays, `kernels` and `product` write a
function for each step, `driver` chains them, and `machine` compiles the result.
"""

from .plan import runs_to_repay
from .runner import build

__all__ = ["build", "runs_to_repay"]
