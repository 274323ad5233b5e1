"""Fixtures for tests of kernels, which work alike on a real GPU and on the simulated one."""

import re
import sys
import uuid
from contextlib import contextmanager

import pytest

from qregistry.kernels import dispatch
from qregistry.kernels.devices import find_device
from simulator import driver, process
from simulator.machine import Fault, machine


def on(*capabilities):
    """Run a test on each of these simulated GPUs. A real GPU runs it once, as what it is."""
    chosen = capabilities if process.is_simulated() else capabilities[:1]
    return pytest.mark.parametrize("gpu", chosen, indirect=True, ids="sm_{}".format)


def sized(real, simulated):
    """Shapes or cases for a real GPU, and the fewer or smaller ones that the simulator gets."""
    return simulated if process.is_simulated() else real


@pytest.fixture
def gpu(request):
    """The first GPU as a `Device`, for which no kernel has been chosen yet."""
    with machine.configured(capability=getattr(request, "param", machine.capability)):
        _forget_choices()
        yield find_device("cuda")
    _forget_choices()


def _forget_choices():
    dispatch.forget()
    if runtime := sys.modules.get("qregistry_torch_core.runtime"):
        runtime._device.cache_clear()


@pytest.fixture
def launches(monkeypatch):
    """The (name, grid) of each launch, first-use checks included."""
    from qregistry.kernels.cuda.launch import Launcher

    made, launch = [], Launcher.__call__

    def record(self, grid, *arguments):
        made.append((self.program.function.__name__, grid))
        launch(self, grid, *arguments)

    monkeypatch.setattr(Launcher, "__call__", record)
    return made


@pytest.fixture
def plant(gpu, monkeypatch):
    """`plant(edit)` changes the PTX of each kernel that the simulator loads from then on."""
    from qregistry.kernels.cuda.driver import open_gpu

    if not process.is_simulated():
        pytest.skip("only the simulator takes planted faults")
    parse = driver.parse
    monkeypatch.setattr(open_gpu(gpu), "kernels", {})
    monkeypatch.setattr(open_gpu(gpu), "name", f"faulty {uuid.uuid4()}")  # verdicts go by it
    yield lambda edit: monkeypatch.setattr(driver, "parse", lambda text: parse(edit(text)))
    machine.faults.clear()


@contextmanager
def caught(message):
    """Expect a launch to fail on a planted fault."""
    from qregistry.kernels.cuda.driver import DriverError

    with pytest.raises(DriverError):
        yield
    [fault] = machine.faults
    assert isinstance(fault, Fault) and re.search(message, str(fault))


def replacing(pattern, replacement="", count=0):
    def edit(text):
        text, found = re.subn(pattern, replacement, text, count=count)
        assert found
        return text

    return edit
