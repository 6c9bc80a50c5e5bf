import gzip
import hashlib
import socket
import struct
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from idx_files import NAMES, idx_bytes, write_digits

from tinygrad_bp import datasets

GOOD = idx_bytes(np.arange(200, dtype=np.uint8).reshape(10, 20))
HUGE_CLAIM = bytes([0, 0, 8, 3]) + struct.pack(">3I", 2**31, 2**31, 28) + bytes(100)


def assert_holds(found, arrays):
    for images, labels, at in ((found[0], found[1], 0), (found[2], found[3], 2)):
        assert images.dtype == np.float32 and labels.dtype == np.int64
        np.testing.assert_allclose(images, arrays[at].reshape(-1, 784) / 255, rtol=1e-7)
        np.testing.assert_array_equal(labels, arrays[at + 1])


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("subfolder", ["", "raw", "MNIST/raw", "FashionMNIST/raw"])
@pytest.mark.parametrize("separator", ["-", "."])
def test_reads_every_layout(tmp_path, zipped, subfolder, separator):
    def spell(name):
        return name.replace("-idx", f"{separator}idx")

    arrays = write_digits(tmp_path / subfolder, zipped=zipped, spell=spell)
    assert_holds(datasets.mnist(str(tmp_path)), arrays)


def test_reads_a_file_that_a_browser_unzipped_but_did_not_rename(tmp_path):
    arrays = write_digits(tmp_path, zipped=False, spell=lambda name: f"{name}.gz")
    assert_holds(datasets.mnist(tmp_path), arrays)


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, "i2"), (12, "i4"), (13, "f4"), (14, "f8")]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_read_idx_knows_every_type(tmp_path, code, dtype, shape):
    array = np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)
    (tmp_path / "file").write_bytes(idx_bytes(array, code))
    found = datasets.read_idx(tmp_path / "file")
    np.testing.assert_array_equal(found, array, strict=True)
    assert found.flags.writeable


DAMAGED = {
    "empty": (b"", "truncated"),
    "cut header": (GOOD[:6], "truncated"),
    "cut body": (GOOD[:-1], "truncated"),
    "too long": (GOOD + b"x", "holds more"),
    "cut gzip": (gzip.compress(GOOD)[:-20], "ended"),
    "bad checksum": (gzip.compress(GOOD)[:-8] + bytes(8), "CRC"),
    "bad stream": (gzip.compress(GOOD)[:10] + b"\xff" * 50, "decompressing"),
    "web page": (b"\n<!DOCTYPE html><title>403</title>", "HTML"),
    "foreign": (b"PK\x03\x04 and so on", "not an IDX file"),
    "huge claim": (HUGE_CLAIM, "claims"),
    "huge zipped claim": (gzip.compress(HUGE_CLAIM + bytes(20_000_000)), "claims"),
    "zipped but cut body": (gzip.compress(GOOD[:-1]), "truncated"),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_file_is_named_without_using_much_memory(tmp_path, kind):
    content, cause = DAMAGED[kind]
    (tmp_path / "broken").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"broken: .*{cause}"):
            datasets.read_idx(tmp_path / "broken")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        (NAMES[1], (7,), "120 images, but .* 7 labels"),
        (NAMES[0], (120,), "3 axes"),
        (NAMES[2], (40, 8, 8), "differ in size"),
    ],
)
def test_files_that_do_not_belong_together(tmp_path, name, shape, cause):
    write_digits(tmp_path, zipped=False)
    (tmp_path / name).write_bytes(idx_bytes(np.zeros(shape, np.uint8)))
    with pytest.raises(ValueError, match=cause):
        datasets.mnist(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    write_digits(tmp_path / "MNIST/raw", zipped=False)
    (tmp_path / "MNIST/raw" / NAMES[3]).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {NAMES[3]} "):
        datasets.mnist(tmp_path)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server as the only mirror, with a good folder and one of error pages."""
    pytest.importorskip("pooch")
    served = tmp_path / "served"

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *args):
            server.requests.append(self.path)

    server = HTTPServer(("127.0.0.1", 0), partial(Handler, directory=served))
    server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
    server.arrays = write_digits(served / "good")
    (served / "pages").mkdir()
    digests = {}
    for name in NAMES:
        (served / "pages" / f"{name}.gz").write_text("<html>Please sign in</html>")
        digests[name] = hashlib.sha256((served / "good" / f"{name}.gz").read_bytes()).hexdigest()
    monkeypatch.setattr(datasets, "SHA256", digests)
    monkeypatch.setattr(datasets, "MIRRORS", (f"{server.url}/good/",))
    monkeypatch.setenv("TINYGRAD_BP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_downloads_once_and_repairs_its_cache(mirror, tmp_path):
    assert_holds(datasets.mnist(), mirror.arrays)
    assert_holds(datasets.mnist(), mirror.arrays)
    assert len(mirror.requests) == 4
    (tmp_path / "cache/mnist" / f"{NAMES[0]}.gz").write_bytes(b"half")
    assert_holds(datasets.mnist(), mirror.arrays)
    assert len(mirror.requests) == 5


@pytest.mark.parametrize("first", ["absent", "pages"])
def test_falls_back_to_the_next_mirror(mirror, monkeypatch, first):
    monkeypatch.setattr(datasets, "MIRRORS", (f"{mirror.url}/{first}/", f"{mirror.url}/good/"))
    assert_holds(datasets.mnist(), mirror.arrays)


def test_a_wrong_checksum_is_refused_and_not_kept(mirror, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets, "MIRRORS", (f"{mirror.url}/pages/",))
    with pytest.raises(RuntimeError, match="SHA256"):
        datasets.mnist()
    assert not list((tmp_path / "cache/mnist").iterdir())


def test_offline_says_which_files_to_put_where_and_that_works(mirror, monkeypatch, tmp_path):
    with socket.socket() as deaf:  # bound but not listening, so it refuses connections
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(datasets, "MIRRORS", (f"http://127.0.0.1:{deaf.getsockname()[1]}/",))
        with pytest.raises(RuntimeError) as caught:
            datasets.mnist()
        folder = tmp_path / "cache/mnist"
        assert all(part in str(caught.value) for part in [*NAMES, f"put them in {folder}"])
        for file in (tmp_path / "served/good").iterdir():
            file.rename(folder / file.name)
        assert_holds(datasets.mnist(), mirror.arrays)


def test_the_real_files_match_the_pinned_checksums(real_data):
    folder = Path(real_data, "mnist")
    for name, digest in datasets.SHA256.items():
        assert hashlib.sha256((folder / f"{name}.gz").read_bytes()).hexdigest() == digest
    x, labels, x_test, labels_test = datasets.mnist(folder)
    assert (x.shape, x_test.shape, x.min(), x.max()) == ((60_000, 784), (10_000, 784), 0, 1)
    assert (labels[:5].tolist(), labels_test[:5].tolist()) == ([5, 0, 4, 1, 9], [7, 2, 1, 0, 4])
