import os

import jax
import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest

mpl.use("agg")
# Test processes share a GPU, so none may reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def x64():
    """Most tests run as users do, with x64 off. These need it for their own references."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
