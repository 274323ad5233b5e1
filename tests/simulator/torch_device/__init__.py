"""A strict CUDA device for torch, on the simulated machine.

Its tensors are CPU tensors whose storage is registered as a device's memory. They keep their type
and their `data_ptr()`, so parameters, model libraries and our compiled kernels work on them as
they are. It refuses what CUDA refuses: mixed devices, `numpy()`, integer products, a wait during a
capture, and memory past the limit. It does not model races between streams, or CUDA's rounding.
"""

from . import autocast, operators, runtime, tensors


def install():
    """For the rest of the process, and for the threads that it starts from now on."""
    tensors.install()
    runtime.install()
    autocast.install()
    operators.install()
