"""Settings shared by all tests: repeatable property tests, and plots without a screen."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tinygrad_bp import datasets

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "MIRRORS", ("file:///no-downloads-in-tests/",))
        yield
