"""Naming a device without a framework, for `explain`."""

import re

from qregistry.base.errors import QuantizationError

from .runtime import Device


def find_device(text: str | None) -> Device:
    """`cpu`, `cuda[:N]`, or `sm_90` for a GPU that is not here. By default a GPU if any."""
    text = (text or "auto").strip().lower().replace("gpu", "cuda")
    match = re.fullmatch(r"cpu|auto|cuda(?::(\d+))?|sm_?(\d+)", text)
    if not match:
        raise QuantizationError(f"unknown device {text!r}; use cpu, cuda, cuda:1 or sm_90")
    if match[2]:
        return Device("cuda", 0, int(match[2]))
    gpu = None if text == "cpu" else _gpu(int(match[1] or 0))
    if gpu is None and text.startswith("cuda"):
        raise QuantizationError(f"there is no {text} here; name an architecture, such as sm_90")
    return gpu or Device()


def _gpu(index: int) -> Device | None:
    try:
        from cuda.bindings import driver

        if driver.cuInit(0)[0]:
            return None
        failed, major, minor = driver.cuDeviceComputeCapability(index)
    except (ImportError, RuntimeError):  # no bindings, or no driver
        return None
    return None if failed else Device("cuda", index, 10 * major + minor)
