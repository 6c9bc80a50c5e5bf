"""Modules: things with parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..core.arrays import Array, as_array
from ..core.modes import Observer, using
from ..core.op import Op, op
from ..core.sweep import Sweep
from ..core.value import Value
from ..ops.activations import sigmoid
from .costs import quadratic_cost

Activation = Callable[[Any], Any]

# Each takes a generator and the shape (inputs, outputs).
INITIALISERS: dict[str, Callable[[Any, tuple[int, int]], Array]] = {
    "glorot": lambda rng, shape: rng.uniform(-1, 1, shape) * math.sqrt(6 / sum(shape)),
    "he": lambda rng, shape: rng.standard_normal(shape) * math.sqrt(2 / shape[0]),
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
}


class Module:
    """Base class for models: define `forward`.

    Values and modules kept in attributes, or in lists, tuples and dicts there, are found.
    """

    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Value:
        return self.forward(*args, **kwargs)  # type: ignore[no-any-return]

    def named_parameters(self) -> list[tuple[str, Value]]:
        """Each parameter once, frozen ones too, with a name such as "layers.0.weight"."""
        params = set(map(id, self.parameters()))
        return [(name, x) for name, x in walk(self) if id(x) in params]

    def parameters(self) -> list[Value]:
        """Each parameter once, frozen ones too."""
        # Training loops call this at every step, so it builds no names.
        return [x for _, x in _held(self) if isinstance(x, Value) and x._op is None]

    def zero_grad(self) -> None:
        """Forget the gradients of the parameters."""
        for param in self.parameters():
            param._write_grad(None)

    def _summary(self) -> str:
        return ", ".join(name for name, x in vars(self).items() if isinstance(x, Module | Value))

    def __repr__(self) -> str:
        params = self.parameters()
        frozen = sum(param.size for param in params if not param.requires_grad)
        count = f"{sum(param.size for param in params):,} parameters"
        count += f", {frozen:,} frozen" if frozen else ""
        return f"{type(self).__name__}({'; '.join(filter(None, [self._summary(), count]))})"


def _held(module: Module) -> Iterator[tuple[Any, Any]]:
    """Everything that `module` holds, once, each with its trail: (its holder's trail, its key)."""
    seen: set[int] = set()
    pending: list[tuple[Any, Any]] = [(None, module)]
    while pending:
        trail, item = entry = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield entry
        if isinstance(item, _HOLDERS):
            held: Any = vars(item) if isinstance(item, Module) else item
            for key in reversed(held if isinstance(held, dict) else range(len(held))):
                pending.append(((trail, key), held[key]))


_HOLDERS = (Module, dict, list, tuple)


def walk(module: Module) -> Iterator[tuple[str, Any]]:
    """Everything that `module` holds, once, with its dotted name."""
    for trail, item in _held(module):
        keys = []
        while trail is not None:
            trail, key = trail
            keys.append(str(key))
        yield ".".join(reversed(keys)), item


def _linear_by_weight(g: Array, out: Array, x: Array, weight: Array, bias: Array) -> Array:
    if x.ndim != 2:
        x, g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
    return x.T @ g


@op(
    lambda g, out, x, weight, bias: g @ weight.T,
    _linear_by_weight,
    lambda g, out, x, weight, bias: g,
    broadcasts=True,
)
def linear(x: Array, weight: Array, bias: Array) -> Array:
    """One node for a layer: in a small network, nodes cost more than their arithmetic."""
    z = x @ weight
    if z.dtype != bias.dtype or z.shape[-1:] != bias.shape:
        return z + bias
    z += bias
    return z


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape (inputs, outputs) and a bias that starts at 0.

    `init` is "glorot" (uniform), "he" (normal), "normal" (standard) or "uniform" (in [0, 1)).
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        init: str = "glorot",
        rng: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        if not all(isinstance(size, int | np.integer) and size > 0 for size in (inputs, outputs)):
            raise ValueError(f"layer sizes must be positive integers, got {inputs} and {outputs}")
        if init not in INITIALISERS:
            raise ValueError(f"init must be one of {', '.join(INITIALISERS)}; got {init!r}")
        weights = INITIALISERS[init](np.random.default_rng(rng), (inputs, outputs))
        self.weight = Value(weights, dtype=dtype, name="W")
        self.bias = Value(np.zeros(outputs), dtype=dtype, name="b") if bias else None

    def forward(self, x: Any) -> Value:
        """The weighted input z, for one sample or for samples in rows."""
        weight, bias = self.weight, self.bias
        if not isinstance(x, Value):
            x = as_array(x)
            x = x if x.dtype.kind == "f" else x.astype(weight.dtype)
        try:
            return weight.__rmatmul__(x) if bias is None else linear.apply((x, weight, bias))
        except ValueError:
            if x.shape[-1:] == weight.shape[:1]:
                raise
            raise ValueError(
                f"a layer of {weight.shape[0]} inputs got data of shape {x.shape}; samples are "
                "rows, so the last axis must have that length"
            ) from None

    def _summary(self) -> str:
        return "-".join(map(str, self.weight.shape)) + (", no bias" if self.bias is None else "")


class Sequential(Module):
    """Modules and ops, applied one after another."""

    def __init__(self, *layers: Activation) -> None:
        if not all(map(callable, layers)):
            raise TypeError("Sequential takes its layers one by one: Sequential(*layers)")
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        """The output of the last layer."""
        for layer in self.layers:
            x = layer(x)
        return x

    def _summary(self) -> str:
        return ", ".join(map(_name, self.layers))


class MLP(Module):
    """Linear layers of these `sizes`, with `activation` between them and `output` after them.

    `output=None` gives logits. `layers` holds the `Linear`s.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        activation: Activation | None = sigmoid,
        output: Activation | None = sigmoid,
        bias: bool = True,
        init: str = "glorot",
        rng: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> None:
        if len(sizes) < 2:
            raise ValueError(f"an MLP needs an input size and an output size, got {list(sizes)}")
        if not all(function is None or callable(function) for function in (activation, output)):
            raise TypeError("an activation is a function, such as sigmoid or np.tanh, or None")
        rng = np.random.default_rng(rng)
        self.layers = [
            Linear(inputs, outputs, bias=bias, init=init, rng=rng, dtype=dtype)
            for inputs, outputs in pairwise(sizes)
        ]
        for number, layer in enumerate(self.layers, 1):
            for param in layer.parameters():
                param.name = f"{param.name}{number}"
        self.activation, self.output = activation, output

    def forward(self, x: Any) -> Any:
        """The output, for one sample or for samples in rows."""
        for layer in self.layers[:-1]:
            x = layer(x) if self.activation is None else self.activation(layer(x))
        z = self.layers[-1](x)
        return z if self.output is None else self.output(z)

    def _summary(self) -> str:
        sizes = [self.layers[0].weight.shape[0], *(x.weight.shape[1] for x in self.layers)]
        return f"{'-'.join(map(str, sizes))}, {_name(self.activation)}, output={_name(self.output)}"


def _name(layer: Any) -> str:
    if isinstance(layer, Module):
        return f"{type(layer).__name__}({layer._summary()})"
    return str(getattr(layer, "__name__", layer))


class _WeightedInputs(Observer):
    """Collects the result of each call of these layers."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.weights = {id(layer.weight) for layer in layers}
        self.found: list[Value] = []

    def applied(self, op: Op, inputs: Sequence[Any], arrays: Sequence[Array], out: Value) -> None:
        if op.name in ("linear", "matmul") and id(inputs[1]) in self.weights:
            out._tracked = True  # a frozen layer has an error all the same
            self.found.append(out)


def deltas(
    model: Module, x: Any, y: Any, loss: Callable[[Any, Any], Value] = quadratic_cost
) -> list[NDArray[Any]]:
    """The error δ = ∂cost/∂z of each `Linear`, first layer first. No `.grad` is touched."""
    watcher = _WeightedInputs([item for _, item in walk(model) if isinstance(item, Linear)])
    with using(recording=True, observer=watcher):
        cost = loss(model(x), y)
    if not watcher.found:
        raise ValueError("deltas needs a model with at least one nn.Linear")
    found = Sweep([cost]).run({cost: np.ones(cost.shape, cost.dtype)[()]})
    return [found[z].copy() if z in found else np.zeros(z.shape, z.dtype) for z in watcher.found]
