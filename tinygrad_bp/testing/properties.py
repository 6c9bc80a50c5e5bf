"""`check_op`: all that must hold of an op, as one property test."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from numbers import Real
from typing import Any

import numpy as np
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from ..check.gradcheck import gradcheck
from ..compiler import jit
from ..core.arrays import Array, Shape, as_array
from ..core.op import Op
from ..core.transforms import vjp
from ..core.value import Value
from . import strategies
from .strategies import DOMAIN, Domain

Shapes = str | Sequence[Shape] | st.SearchStrategy[Sequence[Shape]]
Numbers = Domain | Callable[[Shape], st.SearchStrategy[Any]]

# Without `domains`, the first of these on which the op is finite.
_DOMAINS: list[Domain] = [DOMAIN, (0, 3), (-1, 1), (0, 1), (1, 3)]


def check_op(
    op: Op,
    shapes: Shapes | None = None,
    domains: Domain | Sequence[Numbers] | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    order: int = 2,
    float32: bool = True,
    examples: int = 30,
) -> None:
    """Test `op` on drawn inputs, and raise with the smallest example that breaks it.

    It must have right derivatives up to `order`, rules that are linear in g, and the same results
    when compiled. It must leave its inputs unchanged and, unless `float32` is off, keep float32.

    `shapes` is one shape for each input, a signature such as "(n,k),(k,m)", or a strategy.
    By default inputs have one shape, or broadcast if the op declares that. `domains` is
    (low, high) for all inputs, or a list with, for each, such a pair or a function from a shape
    to a strategy. `params` are the op's keywords, or strategies for them.
    """
    if not isinstance(op, Op):
        raise TypeError(f"check_op takes an op, got {op!r:.60}; for other functions use gradcheck")
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}")
    conclusive = []

    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(call=_calls(op, shapes, domains, params or {}))
    def holds(call: tuple[list[Array], dict[str, Any]]) -> None:
        trial = _Trial(op, *call)
        try:
            trial.check_unchanged()
            if float32:
                trial.check_float32()
            conclusive.append(trial.check_derivatives(order))
            trial.check_linearity()
            trial.check_compiled()
        except (ValueError, TypeError, IndexError) as error:
            raise trial.failure(f"raises {type(error).__name__}: {error}") from error

    advice = (
        f"check_op found no inputs at which {op.name!r} can be checked: give shapes= or domains="
    )
    try:
        with np.errstate(all="ignore"):
            holds()
    except Unsatisfiable as error:
        raise ValueError(advice) from error
    if not any(conclusive):
        raise ValueError(advice)


@st.composite
def _calls(
    draw: st.DrawFn, op: Op, shapes: Shapes | None, domains: Any, params: Mapping[str, Any]
) -> tuple[list[Array], dict[str, Any]]:
    """Inputs and keywords at which `op` is defined."""
    keywords = {
        key: draw(x) if isinstance(x, st.SearchStrategy) else x for key, x in params.items()
    }
    drawn = draw(_shapes(op, shapes))
    if not op.variadic and len(drawn) != len(op.rules):
        raise ValueError(f"{op.name!r} takes {len(op.rules)} input(s), but shapes has {len(drawn)}")

    def is_defined(inputs: Sequence[Array]) -> bool:
        try:
            return bool(np.isfinite(op.forward(*map(_own, inputs), **keywords)).all())
        except (ValueError, IndexError) as error:
            if shapes is None or isinstance(error, np.linalg.LinAlgError):
                return False
            raise

    def suits(domain: Domain) -> bool:
        rng = np.random.default_rng(0)
        return all(is_defined([rng.uniform(*domain, shape) for shape in drawn]) for _ in range(20))

    if domains is None:
        domains = next(filter(suits, _DOMAINS), DOMAIN)
    if isinstance(domains[0], Real):
        domains = [domains] * len(drawn)
    if len(domains) != len(drawn):
        raise ValueError(f"domains has {len(domains)} entries for {len(drawn)} input(s)")
    inputs = [
        draw(domain(shape) if callable(domain) else strategies.arrays(shape, domain=domain))
        for shape, domain in zip(drawn, domains, strict=True)
    ]
    assume(is_defined(inputs))
    return inputs, keywords


def _shapes(op: Op, shapes: Shapes | None) -> st.SearchStrategy[Sequence[Shape]]:
    if isinstance(shapes, st.SearchStrategy):
        return shapes
    if isinstance(shapes, str):
        signature = shapes.replace(" ", "").partition("->")[0] + "->()"
        return mutually_broadcastable_shapes(
            signature=signature, max_dims=int(op.broadcasts), max_side=4
        ).map(lambda drawn: drawn.input_shapes)
    if shapes is not None:
        if not all(isinstance(shape, tuple | list) for shape in shapes):
            raise TypeError(f"shapes takes one shape for each input, as in [(2, 3)]; got {shapes}")
        return st.just([tuple(shape) for shape in shapes])

    def of_count(count: int) -> st.SearchStrategy[Sequence[Shape]]:
        if op.broadcasts:
            return strategies.broadcastable_shapes(count)
        return strategies.shapes().map(lambda shape: [shape] * count)

    return st.integers(1, 3).flatmap(of_count) if op.variadic else of_count(len(op.rules))


class _Trial:
    """The properties of an op at one point."""

    def __init__(self, op: Op, inputs: Sequence[Array], params: Mapping[str, Any]) -> None:
        self.op, self.inputs, self.params = op, [np.asarray(x) for x in inputs], params
        self.free = [
            at
            for at, x in enumerate(self.inputs)
            if x.dtype.kind == "f" and (op.variadic or op.rules[at])
        ]
        self.point = [self.inputs[at] for at in self.free]
        self.rng = np.random.default_rng(0)
        self.shape = np.shape(op.forward(*map(_own, inputs), **params))

    def call(self, *free: Array) -> Array:
        """The op as a function of the inputs that have a rule."""
        given = dict(zip(self.free, free, strict=True))
        fixed = [x.astype(free[0].dtype) if x.dtype.kind == "f" else x for x in self.inputs]
        return self.op(*(given.get(at, x) for at, x in enumerate(fixed)), **self.params)

    def pull(self, g: Array, *free: Array) -> list[Array]:
        """The result, followed by the gradients."""
        out, pullback = vjp(self.call, *free)
        return [out, *pullback(g)]

    def cotangent(self) -> Array:
        return np.asarray(self.rng.standard_normal(self.shape))

    def require(self, holds: Any, problem: str) -> None:
        if not holds:
            raise self.failure(problem)

    def failure(self, problem: str) -> AssertionError:
        inputs = "".join(f"\n  input {at} = {x.tolist()}" for at, x in enumerate(self.inputs))
        params = "".join(f"\n  {key} = {item!r}" for key, item in self.params.items())
        return AssertionError(f"op {self.op.name!r} {problem}\nat{inputs}{params}")

    def check_unchanged(self) -> None:
        """Runs the op's own functions, since the engine would refuse them a write."""
        op, inputs = self.op, [_own(x) for x in self.inputs]
        out = np.array(op.forward(*inputs, **self.params))
        self.require(all(map(np.array_equal, inputs, self.inputs)), "changes an input in place")
        operands = [self.cotangent(), out, *inputs]
        for position, rule in enumerate(op.rules):
            copies = [_own(x) for x in operands]
            if rule is not None:
                rule(*copies, **{**op.defaults, **self.params})
            problem = f"changes an argument in place, in the rule for input {position}"
            self.require(all(map(np.array_equal, copies, operands)), problem)

    def check_derivatives(self, order: int) -> bool:
        """Whether differences could decide."""
        values = {f"input {at}": Value(self.inputs[at]) for at in self.free}
        report = gradcheck(lambda: self.call(*values.values()), wrt=values, order=order)
        first_is_right = all(row.status == "pass" for row in report.rows[: len(values)])
        hint = " (order=1 leaves this out)" if first_is_right else ""
        self.require(report.status != "fail", f"has a wrong derivative{hint}:\n{report}")
        return first_is_right

    def check_linearity(self) -> None:
        g, h = self.cotangent(), self.cotangent()
        _, *of_g = self.pull(g, *self.point)
        _, *of_h = self.pull(h, *self.point)
        for a, b in [(1, 1), (-1e6, 0), (0, 1e-12)]:
            _, *found = self.pull(a * g + b * h, *self.point)
            for at, mixed, x, y in zip(self.free, found, of_g, of_h, strict=True):
                problem = f"has a rule for input {at} that is not linear in g"
                self.require(_close(mixed / (abs(a) + b), (a * x + b * y) / (abs(a) + b)), problem)

    def check_float32(self) -> None:
        point = [x.astype(np.float32) for x in self.point]
        out, *_ = self.pull(self.cotangent(), *point)
        self.require(out.dtype == np.float32, f"turns float32 into {out.dtype}")

    def check_compiled(self) -> None:
        g = self.cotangent()
        expected = self.pull(g, *self.point)
        # Traced at other numbers, so that any which stick in the program show.
        other = [np.asarray(x * (1 - 2**-12)) for x in (g, *self.point)]
        for backend in ["numpy", "native"] if find_spec("llvmlite") else ["numpy"]:
            compiled = jit(self.pull, backend)
            found = [compiled(*arguments) for arguments in (other, other, (g, *self.point))][-1]
            problem = f"differs when compiled for {backend}: {found} in place of {expected}"
            self.require(all(map(_close, found, expected)), problem)


def _own(x: Array) -> Array:
    return as_array(x, copy=True)


def _close(found: Array, expected: Array) -> bool:
    """Whether they are equal but for rounding, wherever `expected` is finite."""
    finite = np.isfinite(expected)
    size = np.max(abs(expected), where=finite, initial=0)
    return np.shape(found) == np.shape(expected) and bool(
        np.all(abs(found - expected) <= 1e-9 * size + 1e-12, where=finite)
    )
