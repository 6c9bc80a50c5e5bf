"""NumPy's ufuncs on vectors, with NumPy's results for NaN and infinities."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..graph import BOOL, CAST, Node
from .ir import Function, Vector, constant

Operand = Vector | float

_LN2_HIGH = 0.693145751953125  # few enough bits that its multiples are exact
_LN2_LOW = 1.4286068203094172321e-6
_MOST_SCALAR_CALLS = 256  # on more elements, NumPy's own loop is worth leaving native code for


def _like(x: Vector, operand: Operand) -> Vector:
    return operand if isinstance(operand, Vector) else constant(operand, x.dtype, x.lanes)


def _binary(instruction: str, f: Function, x: Vector, y: Operand) -> Vector:
    return x._replace(name=f(f"{instruction} {x}, {_like(x, y).name}"))


def _compare(instruction: str, f: Function, x: Vector, y: Operand) -> Vector:
    return _binary(instruction, f, x, y)._replace(dtype=BOOL)


def _intrinsic(name: str, f: Function, x: Vector, *others: Operand) -> Vector:
    operands = (x, *(_like(x, other) for other in others))
    return x._replace(name=f(f.intrinsic(f"{name}.{x.suffix}", x.type, *operands)))


def _convert(instruction: str, f: Function, x: Vector, dtype: Any) -> Vector:
    new = x._replace(dtype=np.dtype(dtype))
    return (
        x._replace(dtype=new.dtype)
        if new.type == x.type
        else new._replace(name=f(f"{instruction} {x} to {new.type}"))
    )


_add, _subtract, _multiply, _divide = (
    partial(_binary, f"f{x}") for x in ("add", "sub", "mul", "div")
)
_less, _greater, _equal = (partial(_compare, f"fcmp o{x}") for x in ("lt", "gt", "eq"))
multiply_add = partial(_intrinsic, "fmuladd")


def select(f: Function, condition: Vector, x: Operand, y: Vector) -> Vector:
    return y._replace(name=f(f"select {condition}, {_like(y, x)}, {y}"))


def cast(f: Function, x: Vector, dtype: np.dtype[Any]) -> Vector:
    grows = dtype.itemsize >= x.dtype.itemsize
    if dtype.kind == "b":
        return _compare("fcmp une" if x.dtype.kind == "f" else "icmp ne", f, x, 0)
    if x.dtype.kind == "f":
        return _convert("fpext" if grows else "fptrunc", f, x, dtype)
    if dtype.kind == "f":
        return _convert("sitofp" if x.dtype.kind == "i" else "uitofp", f, x, dtype)
    return _convert(
        "trunc" if not grows else "sext" if x.dtype.kind == "i" else "zext", f, x, dtype
    )


def _extreme(beats: Callable[..., Vector], f: Function, x: Vector, y: Operand) -> Vector:
    y = _like(x, y)
    if y.name.startswith("splat"):  # LLVM drops the NaN test of a constant
        x, y = y, x
    return select(f, _compare("fcmp uno", f, x, x), x, select(f, beats(f, x, y), x, y))


_maximum, _minimum = partial(_extreme, _greater), partial(_extreme, _less)


def _polynomial(f: Function, x: Vector, coefficients: Sequence[float]) -> Vector:
    """By Estrin's scheme, whose chain of dependent steps is shorter than Horner's."""
    terms = [_like(x, number) for number in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [multiply_add(f, x, b, a) for a, b in pairs] + terms[len(terms) // 2 * 2 :]
        x = _multiply(f, x, x)
    return terms[0]


def _bits(f: Function, x: Vector) -> Vector:
    return _convert("bitcast", f, x, f"i{x.dtype.itemsize}")


def _power_of_two(f: Function, n: Vector, dtype: np.dtype[Any]) -> Vector:
    info = np.finfo(dtype)
    biased = _binary("add", f, n, info.maxexp - 1)
    return _convert("bitcast", f, _binary("shl", f, biased, info.nmant), dtype)


def _exp_parts(f: Function, x: Vector) -> tuple[Vector, Vector]:
    """An integer n and a small p, such that exp(x) = 2ⁿ (1 + p)."""
    rounder = _like(x, 1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # adding it leaves no fraction
    shifted = multiply_add(f, x, 1 / math.log(2), rounder)
    n = _subtract(f, shifted, rounder)
    r = multiply_add(f, n, -_LN2_LOW, multiply_add(f, n, -_LN2_HIGH, x))
    degree = 7 if x.dtype == np.float32 else 13
    series = _polynomial(f, r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    p = multiply_add(f, _multiply(f, r, r), series, r)
    return _binary("sub", f, _bits(f, shifted), _bits(f, rounder)), p


def _exp(f: Function, x: Vector) -> Vector:
    limit = 105 if x.dtype == np.float32 else 750  # past underflow and overflow
    n, p = _exp_parts(f, _maximum(f, _minimum(f, x, limit), -limit))
    half = _binary("ashr", f, n, 1)  # 2ⁿ itself may be out of range when the result is not
    first, second = (_power_of_two(f, k, x.dtype) for k in (half, _binary("sub", f, n, half)))
    return _multiply(f, multiply_add(f, p, first, first), second)


def _tanh(f: Function, x: Vector) -> Vector:
    n, p = _exp_parts(f, _minimum(f, _multiply(f, _intrinsic("fabs", f, x), 2), 40))
    scale = _power_of_two(f, n, x.dtype)
    grown = multiply_add(f, p, scale, _subtract(f, scale, 1))  # exp(2|x|) - 1
    return _intrinsic("copysign", f, _divide(f, grown, _add(f, grown, 2)), x)


def _log(f: Function, x: Vector) -> Vector:
    info = np.finfo(x.dtype)
    denormal = _less(f, x, float(info.tiny))
    bits = _bits(f, select(f, denormal, _multiply(f, x, 2.0**64), x))
    # x = 2ⁿ (1 + m), with 1 + m between √½ and √2.
    n = _binary("ashr", f, _binary("sub", f, bits, _bits(f, _like(x, 0.5**0.5))), info.nmant)
    m = _binary("sub", f, bits, _binary("shl", f, n, info.nmant))
    m = _subtract(f, _convert("bitcast", f, m, x.dtype), 1)
    n = cast(f, cast(f, n, np.dtype(np.int32)), x.dtype)
    n = select(f, denormal, _subtract(f, n, 64), n)
    s = _divide(f, m, _add(f, m, 2))  # log(1 + m) = 2 artanh(s)
    square = _multiply(f, s, s)
    terms = 4 if x.dtype == np.float32 else 10
    series = _polynomial(f, square, [2 / (2 * k + 3) for k in range(terms)])
    rest = multiply_add(
        f, s, _subtract(f, _multiply(f, square, series), m), _multiply(f, n, _LN2_LOW)
    )
    result = multiply_add(f, n, _LN2_HIGH, _add(f, m, rest))
    result = select(f, _compare("fcmp uge", f, x, math.inf), x, result)
    return select(f, _less(f, x, 0), math.nan, select(f, _equal(f, x, 0), -math.inf, result))


def _log1p(f: Function, x: Vector) -> Vector:
    total = _add(f, x, 1)
    lost = _divide(f, _subtract(f, x, _subtract(f, total, 1)), total)
    result = _log(f, total)
    return select(f, _compare("fcmp uno", f, lost, lost), result, _add(f, result, lost))


def _sign(f: Function, x: Vector) -> Vector:
    return select(f, _greater(f, x, 0), 1, select(f, _less(f, x, 0), -1, _add(f, x, 0)))


def _logical(instruction: str, f: Function, x: Vector, y: Vector) -> Vector:
    return _binary(instruction, f, cast(f, x, BOOL), cast(f, y, BOOL))


def _by_libm(name: str, f: Function, *args: Vector) -> Vector:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    wide = [cast(f, x, np.dtype(np.float64)) for x in args]
    out = wide[0]
    for lane in range(out.lanes):
        operands = ", ".join(f"double {f(f'extractelement {x}, i32 {lane}')}" for x in wide)
        number = f(f"call double inttoptr (i64 {address} to ptr)({operands})")
        out = out._replace(name=f(f"insertelement {out}, double {number}, i32 {lane}"))
    return cast(f, out, args[0].dtype)


_ORDERS = {np.less: "lt", np.less_equal: "le", np.greater: "gt", np.greater_equal: "ge"}
_ANY: dict[Any, Callable[..., Vector]] = {
    np.where: select,
    np.logical_not: lambda f, x: _binary("xor", f, cast(f, x, BOOL), 1),
    **{getattr(np, f"logical_{name}"): partial(_logical, name) for name in ("and", "or", "xor")},
}
_EXACT: dict[Any, Callable[..., Vector]] = {
    **_ANY,
    **{getattr(np, f"bitwise_{name}"): partial(_binary, name) for name in ("and", "or", "xor")},
    np.invert: lambda f, x: _binary("xor", f, x, -1),
    np.equal: partial(_compare, "icmp eq"),
    np.not_equal: partial(_compare, "icmp ne"),
}
_BY_KIND: dict[str, dict[Any, Callable[..., Vector]]] = {
    "b": _EXACT,
    **{
        kind: {
            **_EXACT,
            **{ufunc: partial(_compare, f"icmp {sign}{order}") for ufunc, order in _ORDERS.items()},
            np.add: partial(_binary, "add"),
            np.subtract: partial(_binary, "sub"),
            np.multiply: partial(_binary, "mul"),
            np.maximum: partial(_intrinsic, f"{sign}max"),
            np.minimum: partial(_intrinsic, f"{sign}min"),
        }
        for kind, sign in ("is", "uu")
    },
    "f": {
        **_ANY,
        **{ufunc: partial(_compare, f"fcmp o{order}") for ufunc, order in _ORDERS.items()},
        **{
            getattr(np, name): partial(_intrinsic, name)
            for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign")
        },
        np.add: _add, np.subtract: _subtract, np.multiply: _multiply, np.divide: _divide,
        np.maximum: _maximum, np.minimum: _minimum, np.sign: _sign, np.equal: _equal,
        np.exp: _exp, np.log: _log, np.log1p: _log1p, np.tanh: _tanh,
        np.not_equal: partial(_compare, "fcmp une"),
        np.absolute: partial(_intrinsic, "fabs"),
        np.negative: lambda f, x: x._replace(name=f(f"fneg {x}")),
        np.reciprocal: lambda f, x: _divide(f, _like(x, 1), x),
        np.isnan: lambda f, x: _compare("fcmp uno", f, x, x),
        np.isinf: lambda f, x: _equal(f, _intrinsic("fabs", f, x), math.inf),
        np.isfinite: lambda f, x: _less(f, _intrinsic("fabs", f, x), math.inf),
    },
}  # fmt: skip
_LIBM = {
    getattr(np, name): name.replace("arc", "a").replace("power", "pow")
    for name in (
        "sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "arcsinh",
        "arccosh", "arctanh", "exp2", "expm1", "log2", "log10", "cbrt", "hypot", "power",
    )
}  # fmt: skip


def lowering(function: Any, dtype: np.dtype[Any]) -> Callable[..., Vector]:
    return _BY_KIND[dtype.kind].get(function) or partial(_by_libm, _LIBM[function])


def can_map(node: Node) -> bool:
    kind = node.args[-1].dtype.kind
    if node.attr is CAST:  # C leaves a float that fits no integer undefined
        return kind != "f" or node.dtype.kind in "fb"
    if node.attr is not np.where and node.args[0].dtype != node.args[-1].dtype:
        return False
    in_libm = kind == "f" and hasattr(ctypes.pythonapi, _LIBM.get(node.attr, "_"))
    return node.attr in _BY_KIND[kind] or (in_libm and node.size <= _MOST_SCALAR_CALLS)


def instructions(node: Node) -> int:
    """Roughly how much code a map node is."""
    return (
        50 if node.attr in _LIBM else 25 if node.attr in (np.exp, np.log, np.log1p, np.tanh) else 1
    )
