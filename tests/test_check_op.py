"""check_op accepts every built-in op, and rejects each kind of broken one."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_bp as tg
from tinygrad_bp import Value, gradcheck, nn, op, testing
from tinygrad_bp.core.registry import BUILTIN
from tinygrad_bp.testing import check_op

POSITIVE, UNIT, ANY = (0.1, 3), (0.05, 0.95), (-3, 3)


def invertible(shape):
    return testing.arrays(shape, domain=(-1, 1)).map(lambda a: a + 5 * np.eye(shape[-1]))


def indices(shape):
    return testing.arrays(shape, domain=(0, 2)).map(lambda x: x.astype(int))


AXIS = {"axis": st.integers(0, 1)}
ALONG = {"shapes": "(n,k)", "params": AXIS}
SQUARE = {"shapes": "(n,n)", "domains": [invertible]}
COST = {"shapes": "(n,k),(n,k)", "domains": [ANY, UNIT], "params": {"scale": 0.25}}

# What check_op cannot work out by itself.
HINTS = {
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp", "sum", "prod", "max", "min"], ALONG),
    **dict.fromkeys(["cumsum", "cumprod", "sum_of_squares"], ALONG),
    **dict.fromkeys(["inv", "det", "logabsdet", "cholesky", "cofactors"], SQUARE),
    **dict.fromkeys(["squared_error", "logistic_error"], COST),
    **dict.fromkeys(["concatenate", "stack"], {"shapes": "(n,k),(n,k)", "params": AXIS}),
    "binary_surprise": COST | {"domains": UNIT},
    "surprise": COST | {"params": {"scale": 0.25, "one_hot": False}},
    "astype": {"params": {"dtype": np.dtype(np.float64)}, "float32": False},
    "float_power": {"float32": False},
    "matmul": {"shapes": "(n,k),(k,m)"},
    "linear": {"shapes": [(2, 3), (3, 2), (2,)]},
    "solve": {"shapes": "(n,n),(n,k)", "domains": [invertible, ANY]},
    "cofactors_change": {"shapes": [(3, 3), (3, 3)]},
    "singular_values": {"shapes": "(n,k)", "order": 1},
    "reshape": {"params": {"shape": (-1, 1)}},
    "transpose": {"shapes": "(a,b,c)", "params": {"axes": st.permutations(range(3)).map(tuple)}},
    "broadcast_to": {"shapes": [(2, 1)], "params": {"shape": (2, 2, 3)}},
    "roll": {"shapes": "(n,k)", "params": AXIS | {"shift": st.integers(-2, 2)}},
    "getitem": {"shapes": "(2,k),(n)", "domains": [ANY, indices], "params": {"key": ("array",)}},
    "scatter": {
        "shapes": "(n),(n)",
        "domains": [ANY, indices],
        "params": {"key": ("array",), "shape": (3,)},
    },
}


@pytest.mark.parametrize("name", sorted(BUILTIN))
def test_builtin_ops(name):
    check_op(BUILTIN[name], examples=3, **HINTS.get(name, {}))


def test_defaults_suit_an_op_that_broadcasts():
    @op(lambda g, out, x, y: g * x / out, lambda g, out, x, y: g * y / out, broadcasts=True)
    def radius(x, y):
        return np.sqrt(x * x + y * y)

    shapes = set()
    check_op(radius, examples=10)
    spy = op(*radius.rules, broadcasts=True)(
        lambda x, y: shapes.add((x.shape, y.shape)) or np.hypot(x, y)
    )
    check_op(spy, examples=10, order=1)
    assert any(left != right for left, right in shapes)


def test_the_domain_is_found_or_given():
    seen = []
    log = op(lambda g, out, x: g / x)(lambda x: seen.append(x) or np.log(x))
    check_op(log, examples=4)
    seen.clear()
    check_op(log, domains=(100, 101), examples=4, order=1)
    plain = [x for x in seen if type(x) in (np.ndarray, np.float64)]
    assert plain and all(np.all(x > 60) for x in plain)  # the checker's steps go beyond it


def doubles_in_place(x):
    x *= 2
    return x


def scales_g_in_place(g, out, x):
    g *= 2
    return g


def impure_rule(g, out, x):
    return g * (2 if type(x) in (np.ndarray, np.float64, np.float32, Value) else 3)


def twice(x):
    return 2 * x


BROKEN = {
    "wrong derivative:": op(lambda g, out, x: g * np.sin(x))(np.cos),
    r"input 0 = -0\.00": op(lambda g, out, x: g * (x > 0))(lambda x: np.maximum(x, x / 100)),
    "not linear in g": op(lambda g, out, x: 2 * np.clip(g, -100, 100))(twice),
    "turns float32 into float64": op(lambda g, out, x: 2 * g)(lambda x: x * np.float64(2)),
    "changes an (input|argument) in place": op(lambda g, out, x: 2 * g)(doubles_in_place),
    "in place, in the rule for input 0": op(scales_g_in_place)(twice),
    r"order=1 leaves this out\).*": op(lambda g, out, x: g * np.cos(np.asarray(x)))(np.sin),
    "returned shape": op(lambda g, out, x: 2 * g.sum())(twice),
    "differs when compiled": op(impure_rule)(twice),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_ops_are_rejected(message):
    with pytest.raises(AssertionError, match=message):
        check_op(BROKEN[message])


def test_the_example_is_shrunk():
    rule = op(lambda g, out, x: g * np.where(x > 1, 3, 2).astype(x.dtype), name="late")
    with pytest.raises(AssertionError, match=r"(?s)Culprit: late.*input 0 = 1\.00\d*\s"):
        check_op(rule(twice))


def test_a_fault_that_needs_broadcasting_is_found():
    def by_y(g, out, x, y):
        return (g * x).mean() if y.ndim == 0 else g * x

    with pytest.raises(AssertionError, match="the rule for input 1"):
        check_op(op(lambda g, out, x, y: g * y, by_y, broadcasts=True)(np.multiply), order=1)


def test_an_op_that_cannot_be_checked_does_not_pass():
    with pytest.raises(ValueError, match="give shapes= or domains="):
        check_op(op(lambda g, out, x: g)(lambda x: np.log(x - 50)), examples=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op": np.sin}, "takes an op"),
        ({"shapes": (2, 3)}, "one shape for each input"),
        ({"shapes": [(2,), (2,)]}, "takes 1 input"),
        ({"domains": [(0, 1), (0, 1)]}, "2 entries"),
        ({"domains": (0, np.inf)}, "finite"),
        ({"order": 3}, "order"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_op(**{"op": tg.sigmoid} | arguments)


@given(testing.values(domain=(0, 1), dtype=np.float32), testing.broadcastable_shapes(3))
def test_strategies_keep_their_word(value, shapes):
    assert value.requires_grad and value.dtype == np.float32
    assert ((value > 0) & (value < 1)).all()
    assert len(np.broadcast_shapes(*shapes)) == max(map(len, shapes))


@given(testing.mlps(), st.sampled_from([nn.quadratic_cost, nn.binary_cross_entropy]))
def test_every_network_has_the_right_gradient(problem, cost):
    net, x, y = problem
    assert gradcheck(lambda: cost(net(x), y), wrt=net)


def test_hypothesis_is_loaded_on_first_use_and_named_when_missing():
    script = """
import sys, tinygrad_bp
assert "hypothesis" not in sys.modules
sys.modules["hypothesis"] = None
try:
    tinygrad_bp.testing
except ImportError as error:
    print(error)
del sys.modules["hypothesis"]
assert tinygrad_bp.testing.check_op
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "[testing]" in done.stdout
