"""The kernels in order of preference. Choosing one imports no compiler and no framework."""

import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, get_args

from ..errors import unknown, warn
from ..layout import Layout
from .cuda.support import gluon_refusal, has_product, triton_refusal
from .reference import Problem, Product
from .runtime import Device, Runtime

Activations = Literal["auto", "native", "a16"]


class KernelFailure(Exception):
    """Raised by a `Product` constructor that cannot serve after all; the next kernel is tried."""


@dataclass(frozen=True)
class Kernel:
    """`product` names a `Product` subclass; `refusal` says why it cannot run a problem, if so."""

    name: str
    product: str
    refusal: Callable[[Problem], str | None]


def _cpu_refusal(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return "runs on CPUs"
    return None if importlib.util.find_spec("numba") else "needs numba"


KERNELS = [
    Kernel("gluon", "qregistry.kernels.cuda.product:GluonProduct", gluon_refusal),
    Kernel("triton", "qregistry.kernels.cuda.product:TritonProduct", triton_refusal),
    Kernel("cpu", "qregistry.kernels.cpu.product:CpuProduct", _cpu_refusal),
    Kernel("reference", "qregistry.kernels.reference:Product", lambda problem: None),
]


def problem_for(layout: Layout, device: Device, dtype: str, activations: str) -> Problem:
    check_activations(activations)
    wanted = activations == "native" or (activations == "auto" and has_product(layout, device))
    return Problem(layout, device, dtype, wanted and layout.scheme.input is not None)


def check_activations(activations: str) -> None:
    if activations not in get_args(Activations):
        raise unknown("activations mode", activations, get_args(Activations))


def candidates(problem: Problem) -> list[Kernel]:
    """The kernels that accept a problem, best first. The last is always the reference."""
    return [kernel for kernel in KERNELS if kernel.refusal(problem) is None]


@cache
def product_for(problem: Problem, runtime: Runtime) -> Product:
    """The product of the first kernel that accepts the problem and builds."""
    *fast, _ = candidates(problem)
    for kernel in fast:
        try:
            return pkgutil.resolve_name(kernel.product)(problem, runtime)
        except KernelFailure as failure:
            warn(f"the {kernel.name} kernel gives way on {problem.device}: {failure}")
    return Product(problem, runtime)
