"""Settings shared by all tests: repeatable property tests, no screen and no network."""

import os
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from idx_files import NAMES, write_digits

from tinygrad_bp import datasets
from tinygrad_bp.core.registry import NUMPY

os.environ["MPLBACKEND"] = "Agg"  # in the environment, so that subprocesses get it too

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


@pytest.fixture(autouse=True, scope="session")
def no_downloads():
    """Leave no mirror to reach, unless a test sets up its own."""
    with mock.patch.object(datasets, "MIRRORS", ("file:///no-downloads-in-tests/",)):
        yield


@pytest.fixture
def real_data():
    """The folder that holds mnist/ and nist/."""
    return os.environ.get("TINYGRAD_BP_DATA") or pytest.skip("TINYGRAD_BP_DATA is not set")


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """A place to run a user's script, with a small stand-in for the MNIST download."""
    write_digits(tmp_path / "digits")
    files = [tmp_path / "digits" / f"{name}.gz" for name in NAMES]
    monkeypatch.setattr(datasets, "_download", lambda: files)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(NUMPY):  # a script may teach NumPy's functions new ops
        yield tmp_path
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
