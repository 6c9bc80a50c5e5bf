"""Generated machine code against NumPy, for each width of vector, and next to unmapped memory."""

import ctypes
import gc
import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tinygrad_bp import jit, nn, op, optim, relu, value_and_grad
from tinygrad_bp.compiler.native import driver, machine, memory, plan, threads

pytest.importorskip("llvmlite")
seeds = st.integers(0, 2**32 - 1)
floats = st.sampled_from([np.float32, np.float64])


@pytest.fixture(scope="module", params=[64, 32, 16], ids=["as AVX-512", "as AVX2", "as NEON"])
def target(request):
    """Each width of vector. LLVM splits those that the host lacks; wider ones are switched off."""
    host = machine.host()
    if request.param < host.vector_bytes:
        host = host._replace(cpu="haswell" if request.param == 32 else "x86-64", features="")
    host = host._replace(vector_bytes=request.param, registers=16 if request.param == 32 else 32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "host", lambda: host)
        yield


@pytest.fixture(scope="module", autouse=True)
def guarded_scratch():
    with pytest.MonkeyPatch.context() as patch:
        allocate = memory.Arena.allocate
        patch.setattr(memory.Arena, "allocate", lambda arena: guarded(allocate(arena)))
        yield


def guarded(array, at_end=True):
    """A copy of `array` that touches a page which it would crash to read or write."""
    if sys.platform == "win32" or not array.size or not array.ndim:
        return array
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + size - array.nbytes if at_end else page
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def compiled(function, *args):
    """`function`, past its traces, which saw other numbers than it will be given."""
    fast = jit(function, backend="native")
    for _ in range(2):
        fast(*(np.ones_like(x) for x in args))
    assert fast.backend == "native"
    return fast


def assert_as_numpy(function, *args, ulps=0):
    with np.errstate(all="ignore"):
        fast, expected = compiled(function, *args), function(*args)
    for at_end in (True, False):
        found = fast(*(guarded(x, at_end) for x in args))
        for one, other in zip(found, expected, strict=True):
            one, other = np.asarray(one), np.asarray(other)
            assert (one.shape, one.dtype.type) == (other.shape, other.dtype.type)
            if other.dtype.kind == "f" and ulps:
                scale = np.abs(other[np.isfinite(other)]).max(initial=1)
                tolerance = ulps * np.finfo(other.dtype).eps * scale
                np.testing.assert_allclose(one, other, rtol=0, atol=tolerance)
            else:
                np.testing.assert_array_equal(one, other)
    assert fast.traces == 2


def any_axis(x, rng):
    return int(rng.integers(x.ndim))


def any_slice(x, rng):
    return tuple(slice(rng.integers(n), None, rng.choice([1, 1, 2, -1])) for n in x.shape)


def overwritten(x, rng):
    y, key = x.copy(), any_slice(x, rng)
    y[key] += x[key].sum(axis=0)
    return y


def added_to_rows(x, rng):
    y, rows = -x, rng.integers(-len(x), len(x), rng.integers(1, 5, rng.integers(1, 3)))
    np.add.at(y, rows, x[rows[::-1]] if rng.random() < 0.5 else x[:1])
    return y / rows.size


def times_matrix(x, rng):
    weights = rng.uniform(-1, 1, (rng.integers(1, 40), x.shape[-1])).astype(x.dtype) / x.shape[-1]
    return x @ weights.T


MOVES = [
    lambda x, rng: np.tanh(x) * 2 - x / 3,
    lambda x, rng: np.exp(-x * x) + np.log1p(np.abs(x)),
    lambda x, rng: np.sin(x) + np.sqrt(x * x + 1),
    lambda x, rng: np.where(rng.random(x.shape[-1]) < 0.5, x, np.maximum(x, 0)),
    lambda x, rng: x - x.max(axis=any_axis(x, rng), keepdims=True),
    lambda x, rng: x + (x * x).mean(axis=(0, -1) if x.ndim > 1 else 0, keepdims=True),
    lambda x, rng: x.min(axis=any_axis(x, rng))[..., None],
    lambda x, rng: x.transpose(rng.permutation(x.ndim)),
    lambda x, rng: x[any_slice(x, rng)],
    lambda x, rng: x.reshape(-1, x.shape[0]),
    lambda x, rng: x[rng.integers(-len(x), len(x), rng.integers(1, 9))],
    lambda x, rng: np.concatenate([x, -x], any_axis(x, rng)),
    lambda x, rng: np.stack([x, x * 0.5], -1) if x.ndim < 3 else x[0],
    lambda x, rng: np.broadcast_to(x[:1], (3, *x.shape[1:])),
    lambda x, rng: np.cumsum(x, axis=-1) / x.shape[-1],  # has no lowering
    lambda x, rng: np.tanh(x.T @ x / len(x)) if x.ndim == 2 else x,
    lambda x, rng: np.tanh(x @ x.T / x.shape[1]) if x.ndim == 2 else x,
    overwritten,
    added_to_rows,
    times_matrix,
]


@settings(max_examples=30)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 17, 35]), min_size=1, max_size=3),
    moves=st.lists(st.sampled_from(MOVES), min_size=1, max_size=7),
    dtype=floats,
    seed=seeds,
)
def test_random_programs_equal_numpy(target, shape, moves, dtype, seed):
    def program(x):
        rng, results = np.random.default_rng(seed), [x]
        for move in moves:
            results.append(move(results[-1], rng) if results[-1].size < 20_000 else x)
        return results[-1], results[len(results) // 2]

    x = np.random.default_rng(seed).uniform(-1, 1, shape).astype(dtype)
    assert_as_numpy(program, x, ulps=64)


@settings(max_examples=20)
@given(
    sizes=st.tuples(*[st.integers(1, 70)] * 3), flips=st.tuples(*[st.booleans()] * 2), dtype=floats
)
@example(sizes=(1, 9, 1), flips=(False, False), dtype=np.float64)
@example(sizes=(19, 9, 1), flips=(True, False), dtype=np.float32)
@example(sizes=(1, 9, 19), flips=(False, True), dtype=np.float32)
@example(sizes=(7, 1, 19), flips=(True, True), dtype=np.float64)
@example(sizes=(210, 210, 210), flips=(False, True), dtype=np.float32)
def test_products_of_whole_numbers_are_exact(target, sizes, flips, dtype):
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(-9, 9, shape[::-1] if flip else shape).astype(dtype)
        for shape, flip in zip((sizes[:2], sizes[1:]), flips, strict=True)
    )

    def program(a, b):
        a, b = a.T if flips[0] else a, b.T if flips[1] else b
        return np.maximum(a @ b - b[0], 0), a @ b[:, 0], a[0] @ b

    assert_as_numpy(program, a, b)


def awkward_numbers(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 2.5, info.max, np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_log_and_tanh_are_within_three_ulp(target, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    reach = -float(np.log(info.smallest_subnormal)) + 2
    spread = 2 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 20_000)
    parts = [rng.uniform(-reach, reach, 20_000), rng.normal(size=20_000), spread, -spread]
    x = np.concatenate([*parts, rng.normal(1, 0.01, 5000), awkward_numbers(dtype)]).astype(dtype)
    functions = [np.exp, np.log, np.log1p, np.tanh]
    results = compiled(lambda x: [function(x) for function in functions], x)(x)
    for function, found in zip(functions, results, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.longdouble))
            finite = np.isfinite(exact.astype(dtype))
            np.testing.assert_array_equal(found[~finite], exact[~finite].astype(dtype))
            errors = np.abs(found - exact) / np.spacing(np.abs(exact).astype(dtype))
        assert errors[finite].max() <= 3, function


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nans_and_infinities_come_out_as_in_numpy(target, dtype):
    unary = (
        "negative abs sign sqrt floor ceil trunc rint reciprocal isnan isinf isfinite logical_not"
    )
    binary = (
        "add subtract multiply divide maximum minimum copysign less less_equal greater "
        "greater_equal equal not_equal logical_and logical_or logical_xor"
    )

    def program(x, y):
        results = [getattr(np, name)(x) for name in unary.split()]
        results += [getattr(np, name)(x[:, None], y) for name in binary.split()]
        pairs = np.stack(np.broadcast_arrays(x[:, None], y))
        return *results, np.maximum(x, 0), x * 0, x.max(), pairs.min(axis=0), x.astype(np.float32)

    assert_as_numpy(program, awkward_numbers(dtype), awkward_numbers(dtype))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.int64, np.uint64])
def test_integers_and_booleans_equal_numpy(target, dtype):
    def program(x, y):
        arithmetic = x + y, x * y, x & y, x ^ y, ~x, np.maximum(x, y), x // (y | True)
        tests = x < y, x == y, x > 1000, x.any(axis=0), (x != y).all(), np.count_nonzero(x)
        casts = x.astype(np.float32), x.astype(np.int8), (x * 0.5).astype(np.int64), x.astype(bool)
        return *arithmetic, *tests, *casts, x.sum(axis=1), x.max(axis=0), x.min(), x.prod(axis=0)

    x, y = np.random.default_rng(0).integers(-3, 4, (2, 3, 21)).astype(dtype)
    assert_as_numpy(program, x, y)


def test_a_long_float32_sum_stays_accurate():
    x = np.full(3_000_001, 0.1, np.float32)
    assert compiled(np.sum, x)(x) == pytest.approx(x.sum(dtype=np.float64), rel=2e-7)


def test_any_layout_gives_the_same_result():
    def program(a, b):
        return np.tanh(a @ b.T) + (a * b).sum()

    big = np.random.default_rng(0).normal(size=(12, 18))
    plain, fast = big[:6, :9].copy(), compiled(program, big[:6, :9], big[:6, :9])
    locked, unaligned = plain.copy(), np.zeros(plain.nbytes + 1, np.uint8)[1:].view(np.float64)
    locked.flags.writeable, unaligned[:] = False, plain.ravel()
    layouts = [
        big[::2, ::2], big[6:0:-1, :9], np.asfortranarray(plain), locked, unaligned.reshape(6, 9),
        np.broadcast_to(big[0, :9], (6, 9)), np.lib.stride_tricks.as_strided(big, (6, 9), (8, 8)),
        plain.view(np.dtype(np.float64, copy=True)),
    ]  # fmt: skip
    for a in layouts:
        for b in (a, plain):
            np.testing.assert_allclose(fast(a, b), program(a, b), rtol=1e-13)
    assert fast.traces == 2


@pytest.mark.parametrize("dtype", [np.float16, np.longdouble, ">f8", np.float64])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (2, 3)])
def test_empty_arrays_and_rare_dtypes_equal_numpy(dtype, shape):
    x = np.full(shape, 1.5, dtype)
    assert_as_numpy(lambda x: (x * x + 1, x.sum(), (x > 0) * 2.0, x.T, np.dot(x.T, x)), x)


def test_the_code_itself_refuses_an_array_of_another_form():
    fast = compiled(lambda x: x * 2, np.ones((4, 5)))
    run = fast._latest.executable
    for wrong in (np.ones((4, 4)), np.ones(20), np.ones((4, 5), np.float32), np.float64(1)):
        with pytest.raises(ValueError, match="compiled for"):
            run([wrong])


@pytest.mark.parametrize("index", [4, -5, 2**62, -(2**63)])
def test_an_index_out_of_bounds_raises(index):
    table, rows = guarded(np.arange(12.0).reshape(4, 3)), np.array([0, -4, 3])
    fast = compiled(lambda table, rows: table[rows], table, rows)
    with pytest.raises(IndexError, match="out of bounds"):
        fast(table, np.array([0, index, 1]))
    np.testing.assert_array_equal(fast(table, rows), table[rows])

    def counted(table, rows):
        np.add.at(total := table.copy(), rows, table[:1])
        return total

    fast = compiled(counted, table, rows)
    assert "scattered(" in fast.source
    with pytest.raises(IndexError, match="out of bounds"):
        fast(table, np.array([0, index, 1]))
    np.testing.assert_array_equal(fast(table, rows), counted(table, rows))


@op(lambda g, out, x: g / (1 + np.abs(x)) ** 2)
def softsign(x):
    return x / (1 + np.abs(x))


@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(2, 37), min_size=2, max_size=4),
    batch_size=st.integers(1, 24),
    activation=st.sampled_from([np.tanh, relu, softsign, np.arctan]),
    loss=st.sampled_from([nn.mse_loss, nn.softmax_cross_entropy, nn.sigmoid_cross_entropy]),
    adam=st.booleans(),
    layout=st.sampled_from([guarded, np.asfortranarray, lambda x: guarded(x)[::-1, ::-1]]),
    seed=seeds,
)
@example(  # leaves native code in the middle of each step
    sizes=[2, 12, 2],
    batch_size=22,
    activation=np.arctan,
    loss=nn.mse_loss,
    adam=False,
    layout=guarded,
    seed=0,
)
def test_training_equals_eager(target, sizes, batch_size, activation, loss, adam, layout, seed):
    rng = np.random.default_rng(seed)
    x, y = layout(rng.normal(size=(23, sizes[0]))), layout(rng.random((23, sizes[-1])))

    def train(backend):
        net = nn.MLP(sizes, activation=activation, output=None, rng=seed)
        params = net.parameters()
        optimizer = optim.Adam(params, eps=1e-3) if adam else optim.SGD(params, 0.01, 0.9, 0.01)
        settings = {"epochs": 3, "batch_size": batch_size, "rng": seed, "backend": backend}
        history = nn.fit(net, x, y, optimizer=optimizer, loss=loss, **settings)
        assert history.backend == backend
        return np.concatenate([history.loss, *(param.data.ravel() for param in params)])

    np.testing.assert_allclose(train("native"), train("eager"), rtol=1e-10, atol=1e-12)


def test_a_users_op_needs_no_help_from_numpy(monkeypatch):
    drivers, build = [], driver.Driver.__init__
    monkeypatch.setattr(
        driver.Driver, "__init__", lambda *args: drivers.append(args[0]) or build(*args)
    )
    compiled(value_and_grad(lambda x: softsign(x[1:] * x[:-1]).sum()), np.ones(9))
    compiled(np.sort, np.ones(9))
    assert [len(made.stages) - 1 for made in drivers] == [0, 1]


def test_threads_share_a_program():
    def program(a):
        return np.tanh(np.tanh(a @ a) @ a)

    inputs = np.random.default_rng(0).normal(size=(64, 80, 80)) / 9
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(jit(program, backend="native"), inputs))
    np.testing.assert_allclose(found, program(inputs), atol=1e-13)


def test_old_code_is_freed(monkeypatch):
    made, compile_once = [], machine.compiled

    def watched(*args):
        made.append(weakref.ref(code := compile_once(*args)))
        return code

    monkeypatch.setattr(machine, "compiled", watched)
    kept = compiled(np.negative, np.ones(3))
    for size in range(4, machine.CACHED_MODULES + 9):
        compiled(np.negative, np.ones(size))
    gc.collect()
    assert sum(code() is not None for code in made) == machine.CACHED_MODULES + 1
    assert kept(np.arange(3.0)).tolist() == [0, -1, -2]


def test_a_very_long_trace_goes_to_numpy():
    def program(x):
        for _ in range(plan.MAX_NODES):
            x = x * 0.5 + 1
        return x

    fast = jit(program, backend="native")
    assert [fast(np.full(2, 7.0)).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert fast.backend == "numpy"


def test_auto_goes_native_only_for_enough_work():
    x, y = np.eye(3), np.eye(3)[:, :1]
    for epochs, backend in ((5, "numpy"), (50_000, "native")):
        net = nn.MLP([3, 4, 1], rng=0)
        optimizer = optim.SGD(net.parameters(), lr=0.1)
        assert nn.fit(net, x, y, optimizer=optimizer, epochs=epochs).backend == backend
    fast = jit(value_and_grad(lambda w: np.tanh(np.tanh(x @ w) @ w.T).mean()))
    first = [fast(y) for _ in range(5)][-1]
    assert fast.backend == "numpy"
    last = [fast(y) for _ in range(20_000)][-1]
    assert fast.backend == "native"
    np.testing.assert_allclose(last[1], first[1], rtol=1e-13)


@pytest.mark.parametrize("cores", [2, 3, 4])
@pytest.mark.parametrize("sizes", [[300, 131, 3], [700, 17, 5], [9, 1000, 2]])
def test_threads_of_its_own_change_no_bit(monkeypatch, cores, sizes):
    rng = np.random.default_rng(0)
    x, y = guarded(rng.normal(size=(670, sizes[0]))), rng.random((670, sizes[-1]))
    helpers, helping = [], threads.helping
    monkeypatch.setattr(threads, "helping", lambda *args: helpers.append(1) or helping(*args))

    def train(backend, cores):
        monkeypatch.setattr(threads, "available", lambda: cores)
        net = nn.MLP(sizes, rng=0)
        optimizer = optim.Adam(net.parameters(), eps=1e-3)
        nn.fit(net, x, y, optimizer=optimizer, epochs=2, batch_size=67, rng=0, backend=backend)
        return np.concatenate([param.data.ravel() for param in net.parameters()])

    monkeypatch.setattr(threads, "WORK_TO_START_THREADS", 0)
    shared = train("native", cores)
    assert helpers
    np.testing.assert_array_equal(shared, train("native", 1))
    np.testing.assert_allclose(shared, train("eager", 1), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("cores", [1, 2, 3, 16])
def test_a_tall_product_is_exact_on_any_number_of_threads(target, monkeypatch, cores):
    monkeypatch.setattr(threads, "available", lambda: cores)
    rng = np.random.default_rng(0)
    table, b = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(50, 301), (301, 67)])
    rows = rng.integers(-50, 50, 2501)
    assert_as_numpy(lambda table, rows, b: [np.abs(table[rows] @ b - b[0])], table, rows, b)
