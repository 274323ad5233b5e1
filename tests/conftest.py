"""A run is either of the tests marked `gpu` (`-m gpu`) or of the others, which see no GPU."""

import os
import re
from functools import cache
from importlib.util import find_spec

import huggingface_hub
import numpy as np
import pytest

from calibration_fixtures import (  # noqa: F401
    correlated,
    expert_model,
    language_model,
    library,
    tied_model,
    uneven_model,
)
from gpu_fixtures import gpu, launches, plant  # noqa: F401
from qregistry.cli import main
from qregistry.decoding import loop
from simulator import process
from simulator.machine import machine
from support import SMOLLM, Framework, run_python

FIND_DEVICE = "from qregistry.kernels.devices import find_device; print(find_device('auto').type)"


def is_gpu_run(config):
    return bool(re.search(r"(?<!not )\bgpu\b", config.option.markexpr))


def pytest_addoption(parser):
    parser.addoption("--all-architectures", action="store_true", help="and not only a sample")


def pytest_configure(config):
    if not is_gpu_run(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif process.is_simulated() or run_python("-c", FIND_DEVICE).strip() != "cuda":
        if not find_spec("triton"):
            raise pytest.UsageError("the GPU tests need Linux, and: pip install '.[cuda]'")
        process.install()  # asked in another process, since this one can load only one driver


def pytest_terminal_summary(terminalreporter, config):
    if is_gpu_run(config):
        terminalreporter.write_line(f"GPU: {'simulated' if process.is_simulated() else 'real'}")


def pytest_ignore_collect(collection_path, config):
    """A GPU run leaves out files that have no GPU test, so it reports none of their skips.

    It also leaves paddleformers, which cannot share an environment with the `torch` extra, to
    `make test-paddle`.
    """
    if not is_gpu_run(config) or not collection_path.match("test_*.py"):
        return None
    if "paddleformers" in collection_path.name and not find_spec("paddleformers"):
        return True
    return "mark.gpu" not in collection_path.read_text() or None


def pytest_collection_modifyitems(config, items):
    if not is_gpu_run(config):
        on_gpu = [item for item in items if item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=on_gpu)
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and (fault := hub_fault()):
        pytest.skip(f"Hugging Face cannot be reached: {fault}")


@cache
def hub_fault():
    """Asked once, since each download would wait and retry."""
    try:
        url = huggingface_hub.hf_hub_url(SMOLLM, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=10)
    except Exception as error:  # the client raises its HTTP library's errors too
        return type(error).__name__
    return None


@pytest.fixture(autouse=True)
def no_simulated_fault():
    """The product sees only a failed launch, and may have fallen back from it."""
    yield
    faults = list(machine.faults)
    machine.faults.clear()
    assert not faults


@pytest.fixture
def paddle_gpu():
    """Paddle, with a GPU as its current device."""
    paddle = pytest.importorskip("paddle")
    if not (process.is_simulated() or paddle.is_compiled_with_cuda()):
        pytest.skip("this Paddle is not built for the GPU that is here")
    paddle.set_device("gpu")
    yield Framework("paddle")
    paddle.set_device("cpu")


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


@pytest.fixture
def fast(monkeypatch):
    """A list that grows with each text that the fused step decodes."""
    texts, decode = [], loop.decode
    monkeypatch.setattr(loop, "decode", lambda *a, **k: texts.append(a) or decode(*a, **k))
    return texts
