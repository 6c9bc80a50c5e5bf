"""Taking the steps of `fit`, eagerly or through compiled loops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..compiler.graph import TraceError
from ..compiler.loop import Loop
from ..core.arrays import Array, require
from ..core.modes import current_mode
from ..core.op import Op
from ..core.value import Value
from ..optim import Optimizer
from .layers import Module, walk
from .samples import cast

NOT_FINITE = "the cost is not finite"
_PACKAGE = __name__.partition(".")[0]
_STEPS_TO_REPAY_TRACING = 100


class Stepper:
    """Updates a model on batches of `x` and `y`. A batch with no rows stands for all of them."""

    def __init__(
        self,
        model: Callable[[Any], Any],
        loss: Callable[[Any, Any], Value],
        optimizer: Optimizer,
        samples: tuple[Array, Array],
        dtype: np.dtype[Any],
        backend: str,
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.samples, self.dtype = samples, dtype
        mode = current_mode()
        self._asked = "eager" if mode.observer or mode.trace else backend
        self.backend = "eager"  # on which the first batch of the latest epoch ran
        self._loops: dict[int, Loop] = {}  # by batch size
        self._steps_since_tracing = self._wasted_traces = 0
        self._find_parameters()

    def cost(self, x: Array, y: Array) -> Value:
        cost = self.loss(self.model(cast(x, self.dtype)), cast(y, self.dtype))
        if not isinstance(cost, Value) or cost.size != 1:
            found = f"shape {cost.shape}" if isinstance(cost, Value) else type(cost).__name__
            raise TypeError(f"loss must return a Value of one element, got {found}")
        return cost

    def step(self, rows: Array, x: Array, y: Array) -> Array:
        """One update. Returns the cost from before it."""
        self.clear_gradients()
        cost = self.cost(x[rows], y[rows]) if rows.size else self.cost(x, y)
        number = cost._read().reshape(()) if cost.shape else cost._read()
        require(abs(number) < np.inf, NOT_FINITE)
        cost.backward()
        if all(param._read_grad() is None for param in self.optimizer.params):
            raise ValueError(
                "the cost depends on none of the optimizer's parameters; "
                "make the optimizer from this model's parameters()"
            )
        self.optimizer.step()
        return number

    def run(self, batches: Array, steps_left: int) -> Array:
        """Take a step on the first batch, and on as many more as suits. Returns their costs."""
        loop = self._loops.get(batches.shape[1]) or self._compile(batches[0], steps_left)
        if loop is not None:
            costs = loop.run(batches)
            self._steps_since_tracing += len(costs)
            if len(costs):
                return costs
        # A compiled step that fails is repeated here, where it raises with its cause.
        cost = self.step(batches[0], *self.samples)
        if loop is not None:
            loop.use_masks()
        return np.array([cost], np.float64)

    def clear_gradients(self) -> None:
        for param in self.parameters:
            param._write_grad(None)

    def notice_changes(self) -> None:
        """Drop what a callback has put out of date."""
        if self._loops and all(loop.is_current() for loop in self._loops.values()):
            return
        if self._loops and self._steps_since_tracing < _STEPS_TO_REPAY_TRACING:
            self._wasted_traces += 1
        self._loops.clear()
        self._find_parameters()

    def _find_parameters(self) -> None:
        own = self.model.parameters() if isinstance(self.model, Module) else []
        self.parameters = list(dict.fromkeys([*self.optimizer.params, *own]))

    def _compile(self, rows: Array, steps_left: int) -> Loop | None:
        roots, automatic = (self.model, self.loss, self.optimizer), self._asked == "auto"
        if automatic and (self._wasted_traces > 2 or not all(map(_is_pure, roots))):
            self._asked = "eager"
        if self._asked == "eager":
            self.backend = "eager"
            return None
        try:
            data = dict(zip("xy", self.samples, strict=True))
            loop = Loop(self.step, rows, data, roots, distrust=automatic)
        except TraceError:
            if not automatic:
                raise
            self._asked = self.backend = "eager"
            return None
        except ValueError:
            self.step(rows, *self.samples)  # on real numbers the error can say more
            raise
        if self._steps_since_tracing and not self._loops:  # this program may not last either
            steps_left = min(steps_left, 4 * self._steps_since_tracing)
        loop.use(self._asked, steps_left)
        if not self._loops:
            self.backend, self._steps_since_tracing = loop.backend, 0
        self._loops[len(rows)] = loop
        return loop


def _is_pure(item: Any) -> bool:
    """Whether calling `item` runs only the library's code and declared ops."""
    if isinstance(item, Module):
        return all(_is_ours(x) if isinstance(x, Module) else _is_pure(x) for _, x in walk(item))
    if isinstance(item, Optimizer):
        return _is_ours(item)
    if isinstance(item, partial):
        return all(map(_is_pure, (item.func, *item.args, *item.keywords.values())))
    if hasattr(item, "__self__"):
        return _is_pure(item.__self__) and _in_package(item)
    return not callable(item) or isinstance(item, Op | np.ufunc) or _in_package(item)


def _is_ours(item: Module | Optimizer) -> bool:
    methods = [getattr(item, name) for name in ("forward", "step", "update") if hasattr(item, name)]
    return all(map(_in_package, [type(item), *methods]))


def _in_package(function: Any) -> bool:
    # Not __module__ alone, which functools.wraps hands on to a user's wrapper.
    scope = getattr(function, "__globals__", None)
    module = (
        scope["__name__"] if scope else function.__module__ if isinstance(function, type) else ""
    )
    return bool(module.startswith(f"{_PACKAGE}."))
