"""The kernels in order of preference. Choosing one imports no compiler and no framework."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from qregistry.base.errors import unknown_choice
from qregistry.layout import Layout

from .dispatch import Candidate, Dispatcher, KernelFailure, missing_package
from .matmul.cuda.support import cuda_refusal, has_product
from .matmul.reference import MatmulKernel, MatmulSpec
from .runtime import Device, Runtime

Activations = Literal["auto", "native", "a16"]


@dataclass(frozen=True)
class Kernel:
    """A way to multiply.

    Attributes:
        product: The name of a `MatmulKernel` subclass, whose constructor may raise `KernelFailure`.
        refusal: Why it cannot run a problem, if so. That is worth a warning.
        applies: Whether it is meant for a problem at all.
        standby: It stands in for the kernels before it, and is not listed where one accepts.
    """

    name: str
    product: str
    refusal: Callable[[MatmulSpec], str | None] = lambda problem: None
    applies: Callable[[MatmulSpec], bool] = lambda problem: True
    standby: bool = False

    def build(self, problem: MatmulSpec, runtime: Runtime) -> MatmulKernel | None:
        if not self.applies(problem):
            return None
        if reason := self.refusal(problem):
            raise KernelFailure(reason)
        return pkgutil.resolve_name(self.product)(problem, runtime)


def _on_gpu(problem: MatmulSpec) -> bool:
    return problem.device.type != "cpu"


KERNELS = [
    Kernel(
        "gluon",
        "qregistry.kernels.matmul.cuda.kernel:GluonMatmul",
        refusal=lambda problem: cuda_refusal(problem.device),
        applies=lambda problem: _on_gpu(problem) and problem.dtype != "float32",
    ),
    Kernel(
        "triton",
        "qregistry.kernels.matmul.cuda.kernel:TritonMatmul",
        refusal=lambda problem: cuda_refusal(problem.device),
        applies=_on_gpu,
    ),
    Kernel(
        "plain",
        "qregistry.kernels.matmul.plain:PlainMatmul",
        refusal=lambda problem: missing_package("triton"),
        applies=lambda problem: problem.device.type in ("cuda", "rocm"),
        standby=True,
    ),
    Kernel(
        "dequantize",
        "qregistry.kernels.matmul.dequantize:DequantizingMatmul",
        applies=_on_gpu,
        standby=True,
    ),
    Kernel(
        "cpu",
        "qregistry.kernels.matmul.cpu.kernel:CpuMatmul",
        refusal=lambda problem: missing_package("numba"),
        applies=lambda problem: not _on_gpu(problem),
    ),
    Kernel("reference", "qregistry.kernels.matmul.reference:MatmulKernel"),
]
_products = Dispatcher[MatmulKernel]("matmul")


def problem_for(layout: Layout, device: Device, dtype: str, activations: str) -> MatmulSpec:
    check_activations(activations)
    wanted = activations == "native" or (activations == "auto" and has_product(layout, device))
    return MatmulSpec(layout, device, dtype, wanted and layout.scheme.input is not None)


def check_activations(activations: str) -> None:
    if activations not in get_args(Activations):
        raise unknown_choice("activations mode", activations, get_args(Activations))


def candidates(problem: MatmulSpec) -> list[Kernel]:
    """The kernels that accept a problem, best first. The last is always the reference."""
    best, *others = (k for k in KERNELS if k.applies(problem) and not k.refusal(problem))
    return [best, *(kernel for kernel in others if best.standby or not kernel.standby)]


def product_for(problem: MatmulSpec, runtime: Runtime) -> MatmulKernel:
    """The product of the first kernel that accepts the problem and builds."""
    each = (Candidate(kernel.name, partial(kernel.build, problem, runtime)) for kernel in KERNELS)
    return _products.choose((problem, runtime), each, problem.device, runtime)
