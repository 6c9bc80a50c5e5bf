"""Calls that between them reach every built-in op and every supported NumPy function.

A case is a function of some arrays, with the shape and the kind of numbers of each.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tinygrad_bp as tg
from tinygrad_bp.core.registry import BUILTIN


def spread(rng, shape, low, high):
    """Numbers that are well apart from each other, so that no kink lies between neighbours."""
    size = int(np.prod(shape))
    slots = rng.permutation(size) + rng.uniform(0.3, 0.7, size)
    return (low + (high - low) * slots / max(size, 1)).reshape(shape)


def signed(rng, shape, low, high):
    return np.asarray(spread(rng, shape, low, high) * rng.choice([-1, 1], shape))


def invertible(rng, shape):
    return signed(rng, shape, 0.1, 0.6) + np.diag(signed(rng, shape[-1:], 2.5, 4))


def positive_definite(rng, shape):
    factor = invertible(rng, shape)
    return factor @ factor.mT


def singular(rng, shape):
    matrix = invertible(rng, shape)
    matrix[..., 0, :] = 0
    return matrix


KINDS = {
    "any": lambda rng, shape: signed(rng, shape, 0.2, 1.4),
    "large": lambda rng, shape: signed(rng, shape, 2.0, 2.5),
    "unit": lambda rng, shape: signed(rng, shape, 0.1, 0.8),
    "positive": lambda rng, shape: spread(rng, shape, 0.4, 2.0),
    "probability": lambda rng, shape: spread(rng, shape, 0.2, 0.8),
    "above one": lambda rng, shape: spread(rng, shape, 1.3, 3.0),
    "divisor": lambda rng, shape: signed(rng, shape, 0.87, 0.97),
    "either side": lambda rng, shape: spread(rng, shape, 0.1, 0.3) + rng.choice([-2, 0, 2], shape),
    "zeros": lambda rng, shape: signed(rng, shape, 0.2, 1.4) * (rng.random(shape) < 0.6),
    "invertible": invertible,
    "definite": positive_definite,
    "singular": singular,
    "distinct": lambda rng, shape: (
        signed(rng, shape, 0.05, 0.2) + np.eye(*shape[-2:]) * (1 + 2 * np.arange(shape[-1]))
    ),
}


@dataclass
class Case:
    name: str
    f: Callable
    shapes: tuple
    kinds: tuple
    reference: Callable  # the same result from plain NumPy
    order: int

    def draw(self, rng):
        return [np.asarray(KINDS[k](rng, s)) for k, s in zip(self.kinds, self.shapes, strict=True)]


CASES = []


def case(name, f, *shapes, kind="any", reference=None, order=2):
    kinds = (kind,) * len(shapes) if isinstance(kind, str) else kind
    CASES.append(Case(f"{name}-{len(CASES)}", f, shapes, kinds, reference or f, order))


def calls(function, shape, *variants, **options):
    """One case for each variant: a tuple of further arguments, or a dict of keywords."""
    for variant in variants or [()]:
        args, kwargs = ((), variant) if isinstance(variant, dict) else (variant, {})

        def call(x, args=args, kwargs=kwargs):
            return function(x, *args, **kwargs)

        case(function.__name__, call, shape, **options)


CUBE, MATRIX, EMPTY = (2, 3, 2), (2, 3), (0, 2)
MASK = np.array([[True, False, True], [True, True, False]])

# Elementwise

for kind, names in {
    "any": "negative positive conjugate square reciprocal cbrt exp exp2 expm1 sin cos arctan sinh "
    "cosh tanh arcsinh deg2rad radians rad2deg degrees absolute fabs copy real",
    "positive": "sqrt log log2 log10 log1p",
    "unit": "arcsin arccos arctanh tan",
    "above one": "arccosh",
}.items():
    for name in names.split():
        for shape in [MATRIX, (), EMPTY]:
            calls(getattr(np, name), shape, kind=kind)

for kinds, names in {
    ("any", "any"): "add subtract multiply divide hypot logaddexp logaddexp2 arctan2 copysign",
    ("positive", "any"): "power float_power",
    ("large", "divisor"): "remainder fmod",
    ("either side", "divisor"): "maximum minimum fmax fmin",
}.items():
    for ufunc in (getattr(np, name) for name in names.split()):
        for shapes in [((2, 1), (3,)), ((), ()), (EMPTY, (2,))]:
            case(ufunc.__name__, ufunc, *shapes, kind=kinds)
        case(ufunc.__name__, lambda x, f=ufunc: f(x, 0.9), (3,), kind=kinds[0])
        case(ufunc.__name__, lambda y, f=ufunc: f(2.2, y), (3,), kind=kinds[1])

for exponent in [0, 1, 2, 3, -2, np.array([0, 1, 2])]:
    case("power", lambda x, y=exponent: x**y, (3,))
case("power", lambda x: x ** np.array([0, 1, 2]) + x**1 + x**2 + x**3, MATRIX, kind="zeros")
case("operators", lambda x, y: -abs(x) + (+y) * 2 / x - (3 - y) + 2**x + 1 / y, (3,), ())
case("operators", lambda x, y: x % y + 2.2 % y, (3,), (), kind=("large", "divisor"))
case("where", lambda x, y: np.where(MASK, x, y), (3,), (2, 1))
case("where", lambda x: np.where(x > 0, x, 0.5), ())
case(
    "clip",
    lambda x: np.clip(x, -1, 1) + np.clip(x, None, 1) + x.clip(-1),
    MATRIX,
    kind="either side",
)
case("clip", lambda x, y: np.clip(x, -abs(y), abs(y)), (3,), (), kind=("either side", "divisor"))
case("astype", lambda x: np.astype(x * np.ones(1, x.dtype), np.float64), MATRIX)
case("polyval", np.polyval, (3,), MATRIX)
case("full_like", np.full_like, MATRIX, ())

for op, reference in {
    tg.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    tg.relu: lambda x: (x + abs(x)) / 2,
    tg.softplus: lambda x: np.logaddexp(0, x),
    tg.log_sigmoid: lambda x: -np.logaddexp(0, -x),
}.items():
    for shape in [MATRIX, (), EMPTY]:
        case(op.name, op, shape, reference=reference)

for axis in [-1, 0, (0, -1), None]:
    for op, reference in {
        tg.softmax: lambda x, total: np.exp(x) / total,
        tg.log_softmax: lambda x, total: x - np.log(total),
    }.items():
        calls(
            op,
            CUBE,
            {"axis": axis},
            reference=lambda x, f=reference, at=axis: f(x, np.exp(x).sum(at, keepdims=True)),
        )
    for keepdims in [False, True]:
        kwargs = {"axis": axis, "keepdims": keepdims}
        calls(tg.logsumexp, CUBE, kwargs, reference=lambda x, k=kwargs: np.log(np.exp(x).sum(**k)))

# Reductions

AXES = [(), (1,), (-1,), ((0, -1),), ((2, 0),), {"axis": -2, "keepdims": True}, {"keepdims": True}]
for function in [np.sum, np.mean, np.prod, np.max, np.min, np.var, np.std, np.average]:
    calls(function, CUBE, *AXES)
    calls(function, ())
    if function is not np.average:  # NumPy's own divides by zero
        calls(function, (0, 3), (1,))
for function in [np.sum, np.prod, np.max, np.min]:
    calls(function, (), (0,))
    calls(function, MATRIX, ((),), {"axis": 1, "initial": 0.1, "where": MASK})
    calls(function, EMPTY, {"axis": 0, "initial": 2.0})
for function in [np.sum, np.prod]:
    calls(function, EMPTY, (), (0,))
for function in [np.sum, np.prod, np.mean, np.var, np.cumsum]:
    calls(function, MATRIX, {"dtype": np.float64})
for function in [np.mean, np.var, np.std]:
    calls(function, MATRIX, {"axis": 1, "where": MASK})
for function in [np.var, np.std]:
    calls(function, CUBE, {"ddof": 1}, {"axis": (0, 1), "correction": 1, "keepdims": True})
for function in [np.cumsum, np.cumprod]:
    calls(function, CUBE, (), (1,), (-1,))
    calls(function, (), (), (0,))
    calls(function, EMPTY, (), (0,), (1,))
calls(np.amax, CUBE, (1,))
calls(np.amin, CUBE, (1,))
calls(np.prod, CUBE, (), (1,), kind="zeros")
calls(np.cumprod, CUBE, (), (1,), kind="zeros")
case("average", lambda x, w: np.average(x, -2, w), CUBE, (3,), kind="positive")
case("average", lambda x, w: np.average(x, (1, 0), w), CUBE, (3, 2), kind="positive")
case("average", lambda x, w: np.average(x, weights=w), MATRIX, MATRIX, kind="positive")
calls(np.sort, CUBE, (), (1,), (None,))
calls(np.sort, EMPTY, (), (0,))
calls(np.diff, CUBE, (), (0,), (2, 1), (5,))
case("diff", lambda x, y, z: np.diff(x, prepend=y, append=z), MATRIX, (), (2, 1))
calls(np.trace, CUBE, (), (1,), (-1, -1, 1), (7,))

# Indexing

for key in [
    0, -1, (1, 2, 0), np.int64(1), np.array(1), (), ..., None, True, np.False_, [], [1, 1, -2],
    np.s_[::-1, 1:], np.s_[..., None, 0], np.s_[:, 2:1], np.s_[:, [0, 0, 2]], MASK,
    np.s_[[0, 1, 0], :, [1, 1, 1]], np.s_[1, [[0, 1], [1, 1]]], np.s_[[True, False], ..., 1],
    np.s_[:, MASK[0], [0, 0]], np.array([[0, 1], [1, 1]], np.uint8), np.ix_([0, 0], [2, 1]),
]:  # fmt: skip
    case("getitem", lambda x, key=key: x[key], CUBE)
case("getitem", lambda x: x[0] * x[1] + x * x + x[[0, 0]] + x[:, :1] + x[1, 1], MATRIX)
case("getitem", lambda x: x[None] * x[()] + x[...], ())
case("mask", lambda x: x[x > 0].sum(), (4,))
case("getitem", lambda x: x[np.argsort(x)] * x[x.argmax()], (4,))
case("iteration", lambda x: sum(row * row for row in x), MATRIX)
calls(np.take, CUBE, (3,), ([[0, 5], [5, -1]],), ([2, 2], -2), ([], 1))
calls(np.take, (), ([0, 0], -1))
calls(np.take, (3,), {"indices": [-4, 7], "mode": "wrap"}, {"indices": [-4, 7], "mode": "clip"})
calls(np.take_along_axis, MATRIX, (np.array([[2, 2], [0, 1]]), -1), (np.array([[1, 0, 1]]), 0))
calls(np.take_along_axis, MATRIX, (np.array([5, 5, 0]), None))
calls(np.repeat, MATRIX, (2,), (0, 0), ([1, 0, 3], -1))
calls(np.repeat, (), (3,))
calls(np.diagonal, CUBE, (), (1,), (-1, -1, 1), (5,))
for function in [np.diag, np.tril, np.triu]:
    for shape in [(3,), MATRIX, (0,)]:
        calls(function, shape, (), (1,), (-1,))
calls(np.tril, CUBE)

# Shapes

calls(np.reshape, CUBE, (-1,), ((4, -1),), ([3, 4], "F"))
calls(np.reshape, (), ((1, 1),))
calls(np.reshape, EMPTY, ((3, 0),))
calls(np.ravel, CUBE, (), ("F",))
calls(np.ravel, EMPTY)
calls(np.transpose, CUBE, (), ((-1, 0, 1),))
calls(np.transpose, ())
calls(np.broadcast_to, (2, 1), (MATRIX,), ((3, 2, 1),), ((2, 0),))
calls(np.broadcast_to, (), (3,), ((),))
case("broadcast_arrays", np.broadcast_arrays, (2, 1), (3,))
calls(np.roll, CUBE, (5,), (-1, 1), ((1, 2), (0, -2)), (1, (0, 1)))
calls(np.squeeze, (1, 3, 1), (), (-1,), ((0, 2),))
calls(np.expand_dims, MATRIX, (-1,), ((0, 2),))
calls(np.moveaxis, (2, 3, 1), (0, -1), ((0, 1), (-1, 0)))
calls(np.swapaxes, (2, 3, 1), (0, -1))
calls(np.rollaxis, (2, 3, 1), (2,), (0, 3))
calls(np.matrix_transpose, CUBE)
calls(np.flip, CUBE, (), (-1,), ((0, 1),))
calls(np.flip, ())
calls(np.flipud, MATRIX)
calls(np.fliplr, MATRIX)
calls(np.tile, MATRIX, (2,), ((2, 1, 2),), ((0, 1),), ((),))
calls(np.tile, (), (3,))
for function in [np.atleast_1d, np.atleast_2d, np.atleast_3d]:
    calls(function, (3,))
    case(function.__name__, function, (), MATRIX)
for axis in [0, -1, None]:
    case("concatenate", lambda x, y, at=axis: np.concatenate([x, MASK, y, x], at), MATRIX, MATRIX)
    case("append", lambda x, y, at=axis: np.append(x, y, at), MATRIX, MATRIX)
case("concatenate", lambda x, y: np.concatenate((x, y)), EMPTY, (1, 2))
case("concatenate", np.concatenate, CUBE)
case("stack", lambda x, y: np.stack([x, y, x], axis=-2), MATRIX, MATRIX)
case("stack", lambda x: np.stack([x, 2.0]), ())
for function in [np.hstack, np.vstack, np.dstack, np.column_stack]:
    for shape in [(), (3,), MATRIX]:
        case(function.__name__, lambda x, y, f=function: f([x, y]), shape, shape)
case("block", lambda a, b, c: np.block([[a, b], [c, 1.0]]), (2, 2), (2, 1), (2,))
case("block", lambda a: np.block([a, a]), MATRIX)
calls(np.split, CUBE, (2,), ([1, 5], 1), ([2, 1], -2))
calls(np.array_split, (5,), (3,), (7,))
for function in [np.vsplit, np.hsplit, np.dsplit]:
    calls(function, CUBE, ([1],))
if hasattr(np, "unstack"):
    calls(np.unstack, MATRIX, (), {"axis": -1})
calls(
    np.pad,
    MATRIX,
    (1,),
    (0,),
    ((2, 0),),
    {"pad_width": [(0, 1), (2, 1)], "constant_values": (1, 2)},
)
calls(np.pad, MATRIX, *[((4, 1), mode) for mode in ["edge", "wrap", "reflect", "symmetric"]])
calls(np.pad, EMPTY, (1,))
case("methods", lambda x: x.reshape(3, 4).T.swapaxes(0, 1).mT.flatten().copy(), CUBE)
case("methods", lambda x: x.transpose(1, 0, 2).cumsum(0).take([0, 0], 1).max(-1), CUBE)

# Products

for shapes in [
    ((3,), (3,)), (MATRIX, (3,)), ((2,), MATRIX), (MATRIX, (3, 2)), (CUBE, (2,)), ((3,), CUBE),
    (CUBE, (2, 2)), (MATRIX, CUBE), ((2, 1, 1, 3), CUBE), ((3, 0), EMPTY), (EMPTY, (2,)),
]:  # fmt: skip
    case("matmul", np.matmul, *shapes)
    case("dot", np.dot, *shapes)
case("dot", np.dot, (), MATRIX)
case("dot", lambda x: x.dot(2.0), MATRIX)
for shapes in [((3,), (3,)), (CUBE, (3, 2)), ((), (3,)), (EMPTY, (2,))]:
    case("inner", np.inner, *shapes)
    case("outer", np.outer, *shapes)
for shapes in [((3,), (3,)), (CUBE, (3, 2)), (EMPTY, (2,))]:
    case("vecdot", np.vecdot, *shapes)
case("matmul", np.matmul, (2, 1, 3), (2, 3, 1))
case("vdot", np.vdot, MATRIX, (3, 2))
for axes in [0, 1, ([0, 1], [0, -1]), (-1, 0)]:
    case("tensordot", lambda a, b, axes=axes: np.tensordot(a, b, axes), CUBE, MATRIX)
case("tensordot", np.tensordot, CUBE, (3, 2))
for subscripts, *shapes in [
    ("ii", (3, 3)), ("iji->ij", CUBE), ("ij->", MATRIX), ("ba", MATRIX), ("...", ()),
    ("ij,jk", MATRIX, (3, 2)), ("bij,bkj->bik", CUBE, CUBE), ("i,j->ji", (2,), (3,)),
    ("...i,...i", CUBE, (3, 2)), ("i...,i...->...i", (2, 1), MATRIX), ("i,i->", (3,), (1,)),
    ("i,ij,j", (2,), MATRIX, (3,)), (",ij->j", (), MATRIX), ("ij,jk->ik", (3, 0), EMPTY),
    ("aB, aB, aB -> B", MATRIX, MATRIX, MATRIX), ("ij,k->i", MATRIX, (2,)),
]:  # fmt: skip
    case("einsum", lambda *arrays, text=subscripts: np.einsum(text, *arrays), *shapes)
case("einsum", lambda a, b: np.einsum(a, [..., 1], b, [1, 30], [30, ...]), CUBE, MATRIX)

# Linear algebra

for shape in [(3, 3), (2, 2, 2), (1, 1), (0, 2, 2)]:
    for function in [np.linalg.inv, np.linalg.det, np.linalg.slogdet]:
        calls(function, shape, kind="invertible")
    calls(np.linalg.det, shape, kind="singular")
    calls(np.linalg.cholesky, shape, (), {"upper": True}, kind="definite")
for shapes in [((3, 3), (3,)), ((2, 2, 2), (2,)), ((3, 3), CUBE), ((2, 2, 2), MATRIX)]:
    case("solve", np.linalg.solve, *shapes, kind=("invertible", "any"))
calls(
    np.linalg.norm, CUBE, (), {"axis": -1}, {"axis": (2, 0), "keepdims": True}, {"keepdims": True}
)
calls(np.linalg.norm, ())
calls(np.linalg.norm, EMPTY, (), (np.inf, 1))
calls(np.linalg.norm, MATRIX, *[(p, 1) for p in [0, 1, 2, 3, 0.5, -1, np.inf, -np.inf]])
calls(np.linalg.norm, (3, 3), *[(p,) for p in ["fro", 1, -1, np.inf, -np.inf]], kind="distinct")
calls(np.linalg.norm, CUBE, *[(p, (1, 2)) for p in [2, -2, "nuc"]], kind="distinct", order=1)

# Ops that users reach only through other functions


def cofactors(a):
    minors = [np.delete(np.delete(a, i, 0), j, 1) for i, j in np.ndindex(a.shape)]
    signs = (-1) ** np.indices(a.shape).sum(0)
    return np.linalg.det(minors).reshape(a.shape) * signs.astype(a.dtype)


def cofactors_change(a, change):
    """Exact for 3 x 3, where the cofactors are quadratic."""
    return (cofactors(a + change) - cofactors(a - change)) / 2


def log_softmax(z):
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


for shape in [(3,), MATRIX, (2, 2, 3)]:
    case("linear", BUILTIN["linear"], shape, (3, 2), (2,), reference=lambda x, w, b: x @ w + b)
case("identity", BUILTIN["identity"], MATRIX, reference=np.copy)
for kind in ["invertible", "singular"]:
    case("cofactors", BUILTIN["cofactors"], (3, 3), kind=kind, reference=cofactors)
    change = BUILTIN["cofactors_change"]
    case(change.name, change, (3, 3), (3, 3), kind=(kind, "any"), reference=cofactors_change)
case(
    "squared_error",
    lambda a, y: BUILTIN["squared_error"](a, y, scale=0.25),
    MATRIX,
    MATRIX,
    reference=lambda a, y: np.sum((a - y) ** 2) / 4,
)
case(
    "logistic_error",
    lambda z, y: BUILTIN["logistic_error"](z, y, scale=0.25),
    MATRIX,
    MATRIX,
    reference=lambda z, y: np.sum(y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)) / 4,
)
case(
    "binary_surprise",
    lambda a, y: BUILTIN["binary_surprise"](a, y, scale=0.25),
    MATRIX,
    MATRIX,
    kind=("probability", "any"),
    reference=lambda a, y: -np.sum(y * np.log(a) + (1 - y) * np.log(1 - a)) / 4,
)
case(
    "surprise",
    lambda z, y: BUILTIN["surprise"](z, y, one_hot=False, scale=1.0),
    MATRIX,
    MATRIX,
    reference=lambda z, y: -np.sum(y * log_softmax(z)),
)
case(
    "surprise",
    lambda z: BUILTIN["surprise"](z, np.eye(3, dtype=z.dtype)[[2, 0]], one_hot=True, scale=1.0),
    MATRIX,
    reference=lambda z: -log_softmax(z)[[0, 1], [2, 0]].sum(),
)
