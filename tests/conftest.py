import numpy as np
import pytest

from qregistry.cli import main
from qregistry.kernels.devices import find_device
from support import Framework


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and find_device("auto").type != "cuda":
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["torch", "paddle"])
def framework(request):
    return Framework(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns (exit code, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
