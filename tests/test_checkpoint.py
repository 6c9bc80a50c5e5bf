import copy
import errno
import io
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from backends import all_backends

from tinygrad_bp import Value, nn, optim

VERSION_1 = Path(__file__).parent / "fixtures/checkpoint_v1.npz"  # never to be written again
X = np.random.default_rng(0).standard_normal((10, 2))
Y = (X[:, :1] > 0).astype(float)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def trained(make=optim.Adam, sizes=(2, 3, 1), rng=0, **options):
    net = nn.MLP(sizes, rng=rng, **options)
    optimizer = make(net.parameters())
    nn.quadratic_cost(net(X), Y).backward()
    optimizer.step()
    return net, optimizer


def snapshot(net, optimizer):
    state = [{name: value.tolist() for name, value in each.items()} for each in optimizer.state]
    names = ("lr", "betas", "eps", "momentum", "weight_decay")
    settings = [getattr(optimizer, name, None) for name in names]
    return [param.tolist() for param in net.parameters()], state, settings


def assert_refused(path, cause, net=None, optimizer=None):
    if net is None:
        net, optimizer = trained(partial(optim.Adam, lr=0.5), rng=1)
    before = snapshot(net, optimizer)
    with pytest.raises(ValueError, match=f"{path.name}: .*{cause}"):
        nn.load(path, net, optimizer)
    assert snapshot(net, optimizer) == before


def rewrite(path, changes):
    with np.load(path) as file:
        arrays = {**file, **changes}
    np.savez(path, **{key: array for key, array in arrays.items() if array is not None})


@all_backends
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "settings", "other"),
    [
        (optim.SGD, {}, {"momentum": 0.5}),
        (optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}, {}),
        (optim.Adam, {"betas": (0.8, 0.9), "eps": 1e-3}, {}),
    ],
)
def test_resumed_training_equals_uninterrupted(path, backend, dtype, kind, settings, other):
    def train(net, optimizer, epochs, rng):
        options = {"epochs": epochs, "batch_size": 4, "rng": rng, "backend": backend}
        nn.fit(net, X, Y, optimizer=optimizer, **options)

    whole = trained(partial(kind, lr=0.1, **settings), dtype=dtype)
    first = copy.deepcopy(whole)
    train(*whole, 6, np.random.default_rng(1))
    train(*first, 3, rng := np.random.default_rng(1))
    nn.save(path, *first)
    resumed = trained(partial(kind, lr=7.0, **other), rng=5, dtype=dtype)
    nn.load(path, *resumed)
    train(*resumed, 3, rng)
    assert snapshot(*resumed) == snapshot(*whole)


def test_momentum_that_was_turned_off_loads(path):
    net, optimizer = trained(partial(optim.SGD, lr=0.1, momentum=0.9))
    optimizer.momentum = 0
    nn.save(path, net, optimizer)
    other = trained(partial(optim.SGD, lr=1.0, momentum=0.5), rng=1)
    nn.load(path, *other)
    assert snapshot(*other) == snapshot(net, optimizer)


def test_the_version_1_file_opens():
    net, optimizer = trained(sizes=(2, 1))
    nn.load(VERSION_1, net, optimizer)
    params, state, settings = snapshot(net, optimizer)
    assert params == [[[1.0], [-2.0]], [0.5]]
    assert state == [
        {"mean": [[0.25], [0.5]], "square": [[4.0], [9.0]], "steps": 3.0},
        {"mean": [-0.75], "square": [16.0], "steps": 3.0},
    ]
    assert settings == [0.125, (0.5, 0.75), 2**-10, None, 0.0625]


def test_what_is_saved_today_is_version_1(path):
    net, optimizer = trained(sizes=(2, 1))
    nn.load(VERSION_1, net, optimizer)
    nn.save(path, net, optimizer)
    with np.load(path) as today, np.load(VERSION_1) as then:
        assert set(today) == set(then)
        for key in then:
            np.testing.assert_array_equal(today[key], then[key], strict=True)


def test_a_model_loads_alone_in_its_own_dtype_from_exactly_the_path_given(tmp_path):
    net, optimizer = trained()
    nn.save(tmp_path / "no suffix", net, optimizer)
    assert [file.name for file in tmp_path.iterdir()] == ["no suffix"]
    single = nn.MLP([2, 3, 1], dtype=np.float32)
    nn.load(tmp_path / "no suffix", single)
    for found, saved in zip(single.parameters(), net.parameters(), strict=True):
        np.testing.assert_array_equal(found.data, saved.data.astype(np.float32), strict=True)


def test_scalars_frozen_integers_and_odd_names(path):
    def model(number):
        module = nn.Module()
        module.table = {"权重/a": Value(number), "file": Value([number], requires_grad=False)}
        return module

    nn.save(path, model(3))
    nn.load(path, other := model(0))
    assert [param.tolist() for param in other.parameters()] == [3.0, [3]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tinygrad_bp_version": 2}, "version is 2.*upgrade"),
        ({"tinygrad_bp_version": None}, "not a tinygrad_bp checkpoint"),
        ({"model/layers.1.bias": None}, "the file lacks layers.1.bias"),
        ({"model/extra": 1.0}, "the model lacks extra"),
        ({"model/layers.1.bias": np.zeros(4)}, r"layers.1.bias has shape \(4,\).*\(1,\)"),
        ({"model/layers.1.bias": np.array([{}])}, "wrong dtype, object"),
        ({"model/layers.1.bias": np.array([1j])}, "wrong dtype, complex"),
        ({"optimizer/kind": None}, "without an optimizer"),
        ({"optimizer/kind": "SGD"}, "SGD, not Adam"),
        ({"optimizer/settings/lr": -1.0}, "lr must be"),
        ({"optimizer/settings/betas": [0.5, 3.0]}, "beta2 must be"),
        ({"optimizer/settings/eps": np.nan}, "eps is NaN"),
        ({"optimizer/state/layers.1.bias/steps": None}, "lacks layers.1.bias/steps"),
        ({"optimizer/state/layers.1.bias/mean": np.zeros(2)}, "mean has shape"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, changes, cause):
    nn.save(path, *trained())
    rewrite(path, changes)
    assert_refused(path, cause)


def test_numbers_that_overflow_the_models_dtype(path):
    nn.save(path, *trained())
    rewrite(path, {"model/layers.1.bias": np.array([1e300])})
    assert_refused(path, "too large for float32", *trained(dtype=np.float32))


def test_truncated_and_foreign_files(path):
    nn.save(path, *trained())
    whole = path.read_bytes()
    for content in (b"", b"<html>", whole[:100], whole[: len(whole) // 2], whole[:-1]):
        path.write_bytes(content)
        assert_refused(path, "truncated, damaged or not a checkpoint")


def test_a_flipped_bit_is_noticed(path):
    net, optimizer = trained()
    nn.save(path, net, optimizer)
    content = bytearray(path.read_bytes())
    content[content.index(net.layers[1].weight.data.tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(path, "CRC")


def test_a_huge_array_is_refused_by_its_header(path):
    nn.save(path, *trained())
    rewrite(path, {"model/layers.1.bias": None})
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**9,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model/layers.1.bias.npy", header.getvalue())
    tracemalloc.start()
    try:
        assert_refused(path, "1000000000")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_full_disk_leaves_the_earlier_file_and_no_litter(path, monkeypatch):
    nn.save(path, *trained())
    earlier = path.read_bytes()

    def fill_up(file, **arrays):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(OSError, match="No space"):
        nn.save(path, *trained(rng=1))
    assert path.read_bytes() == earlier and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_kill_leaves_the_earlier_file(path):
    nn.save(path, *trained())
    earlier = path.read_bytes()
    script = (
        "import signal, sys, numpy; from tinygrad_bp import nn\n"
        "def die(file, **arrays):\n"
        "    file.write(b'half'); file.flush(); signal.raise_signal(signal.SIGKILL)\n"
        "numpy.savez = die; nn.save(sys.argv[1], nn.MLP([2, 1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == earlier


def test_bad_arguments(path):
    net, optimizer = trained()
    with pytest.raises(TypeError, match="a path, an nn.Module"):
        nn.save(net, path)
    with pytest.raises(ValueError, match="not this model's"):
        nn.save(path, nn.MLP([2, 1]), optimizer)
    with pytest.raises(FileNotFoundError, match="no folder"):
        nn.save(path / "model.npz", net)
    with pytest.raises(ValueError, match="a folder"):
        nn.save(path.parent, net)
    with pytest.raises(FileNotFoundError):
        nn.load(path, net)
