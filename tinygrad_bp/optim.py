"""Optimizers. All their state lives in values, so a compiled step reads and updates it too."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from .core.arrays import Array, Traced
from .core.value import Value, commit, wrap

__all__ = ["SGD", "Adam", "Optimizer"]


class Optimizer:
    """Base class: a subclass defines `update`.

    `state` holds, for each parameter, the arrays that the optimizer keeps for it, by name.
    """

    def __init__(self, params: Iterable[Value], lr: float, weight_decay: float = 0.0) -> None:
        if isinstance(params, Value) or not isinstance(params, Iterable):
            raise TypeError("an optimizer takes a list of values, such as model.parameters()")
        self.params = list(params)
        if not all(isinstance(param, Value) and param._op is None for param in self.params):
            raise TypeError("a parameter must be a Value that you made, not the result of an op")
        self.params = list(dict.fromkeys(self.params))
        if not self.params:
            raise ValueError("the optimizer got no parameters")
        self.weight_decay = weight_decay
        self.state: list[dict[str, Value]] = [{} for _ in self.params]
        self._lr = wrap(0.0)  # a Python float, which leaves float32 as it is
        self.lr = lr

    @property
    def lr(self) -> float:
        """The learning rate. A new one takes effect at the next step, compiled or not."""
        return self._lr._read()  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr._write(lr.item() if isinstance(lr, Traced) else _within("lr", lr))  # type: ignore[attr-defined]

    @property
    def weight_decay(self) -> float:
        """The multiple of each parameter that is added to its gradient."""
        return self._weight_decay

    @weight_decay.setter
    def weight_decay(self, weight_decay: float) -> None:
        self._weight_decay = _within("weight_decay", weight_decay)

    def zero_grad(self) -> None:
        """Forget the gradients of the parameters."""
        for param in self.params:
            param._write_grad(None)

    def step(self) -> None:
        """Update each parameter that has a gradient and is not frozen."""
        lr, changes = self.lr, []
        for param, state in zip(self.params, self.state, strict=True):
            gradient = param._read_grad() if param._tracked else None
            if gradient is None:
                continue
            weights = param._read()
            if self._weight_decay:
                gradient = gradient + self._weight_decay * weights
            memory = {name: value._read() for name, value in state.items()} if state else {}
            changes.append((param, weights - self.update(gradient, memory, lr)))
            if state:
                changes += [(value, memory[name]) for name, value in state.items()]
        commit(changes)

    def update(self, gradient: Array, memory: dict[str, Array], lr: float) -> Array:
        """The step to subtract from one parameter. Rebind the entries of `memory` to keep them."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def _remember(self, name: str, *, counter: bool = False) -> None:
        for param, state in zip(self.params, self.state, strict=True):
            zeros = np.zeros(()) if counter else np.zeros(param.shape, param.dtype)
            state.setdefault(name, wrap(zeros[()]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params)} parameters, lr={self.lr})"


class SGD(Optimizer):
    """Gradient descent: v = momentum * v + (grad + weight_decay * w), then w -= lr * v."""

    def __init__(
        self, params: Iterable[Value], lr: float, momentum: float = 0, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr, weight_decay)
        self.momentum = momentum

    @property
    def momentum(self) -> float:
        """The share of the last step that carries over into the next. Zero forgets it."""
        return self._momentum

    @momentum.setter
    def momentum(self, momentum: float) -> None:
        self._momentum = _within("momentum", momentum, below=1)
        if momentum:
            self._remember("velocity")
        else:
            for state in self.state:
                state.pop("velocity", None)

    def update(self, gradient: Array, memory: dict[str, Array], lr: float) -> Array:
        """One step of descent, with momentum if there is any."""
        if memory:
            gradient = memory["velocity"] = self._momentum * memory["velocity"] + gradient
        return lr * gradient


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay * w` is added to the gradient, as in SGD."""

    def __init__(
        self,
        params: Iterable[Value],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, weight_decay)
        self.betas, self.eps = betas, eps
        self._remember("mean")
        self._remember("square")
        self._remember("steps", counter=True)

    @property
    def betas(self) -> tuple[float, float]:
        """How slowly the means of the gradient and of its square forget."""
        return self._betas

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        beta1, beta2 = betas
        self._betas = (_within("beta1", beta1, below=1), _within("beta2", beta2, below=1))

    @property
    def eps(self) -> float:
        """What is added to the root mean square of the gradient before dividing by it."""
        return self._eps

    @eps.setter
    def eps(self, eps: float) -> None:
        self._eps = _within("eps", eps)

    def update(self, gradient: Array, memory: dict[str, Array], lr: float) -> Array:
        """One step of Adam, with its bias corrections moved into the scalars."""
        beta1, beta2 = self._betas
        steps = memory["steps"] = memory["steps"] + 1
        mean = memory["mean"] = beta1 * memory["mean"] + (1 - beta1) * gradient
        square = memory["square"] = beta2 * memory["square"] + (1 - beta2) * (gradient * gradient)
        correction = np.sqrt(1 - beta2**steps).item()
        rate = lr * correction / (1 - beta1**steps).item()
        return rate * mean / (np.sqrt(square) + self._eps * correction)


def _within(name: str, number: float, below: float = math.inf) -> float:
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, got {number}")
    return float(number)
