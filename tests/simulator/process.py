"""Giving a process, and all the processes that it starts, the simulated GPUs."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from . import cupy_device, driver

STARTUP = Path(__file__).with_name("startup")


def install():
    """Before anything has used CUDA. A framework gets its device when it is imported."""
    if is_simulated():
        return
    driver.install()
    cupy_device.install()
    sys.meta_path.insert(0, _FrameworkFinder())
    for name in _FRAMEWORKS.keys() & sys.modules.keys():
        _FRAMEWORKS[name]()
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(STARTUP), inherited)))


def is_simulated():
    return any(isinstance(finder, _FrameworkFinder) for finder in sys.meta_path)


def _install_on_torch():
    from . import torch_device

    torch_device.install()


def _install_on_paddle():
    from . import paddle_device

    paddle_device.install()


_FRAMEWORKS = {"torch": _install_on_torch, "paddle": _install_on_paddle}


class _FrameworkFinder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _FRAMEWORKS else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                _FRAMEWORKS[name]()

            spec.loader.exec_module = execute_and_install
        return spec
