"""Our own kernels, in order of preference. They are registered as a plugin's are."""

import math

from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.dispatch import missing_package
from qregistry.kernels.runtime import Runtime

from .cpu.integer.support import has_integer_matmul
from .cuda.support import has_8_bit_matmul
from .dequantize import DequantizingMatmul
from .kernel import Kernel
from .reference import MatmulKernel, MatmulSpec

DECODED = "int2", "int3", "int4", "int5", "int6", "int8", "e2m1", "e4m3", "table", "ccq"


class Triton(Kernel):
    priority = 40
    elements = DECODED
    needs_check = False  # it checks each binary itself, as a size class first needs it

    def decodes(self, spec: MatmulSpec) -> bool:
        """Inputs are rounded on the device too, as integers or as floats."""
        grid = spec.input_grid
        return super().decodes(spec) and (
            not grid or grid.number.is_integer or grid.number.is_float
        )

    def applies(self, spec: MatmulSpec) -> bool:
        return spec.device.type != "cpu"

    def refusal(self, spec: MatmulSpec) -> str | None:
        return cuda_refusal(spec.device)

    def quantizes_inputs(self, spec: MatmulSpec) -> bool:
        return has_8_bit_matmul(spec.layout, spec.device)

    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        from .cuda.kernel import TritonMatmul

        return TritonMatmul(spec, runtime)


class Gluon(Triton):
    priority = 50

    def applies(self, spec: MatmulSpec) -> bool:
        return super().applies(spec) and spec.dtype != "float32"

    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        from .cuda.kernel import GluonMatmul

        return GluonMatmul(spec, runtime)


class Plain(Kernel):
    priority = 30
    elements = DECODED
    standby = True

    def applies(self, spec: MatmulSpec) -> bool:
        return spec.device.type in ("cuda", "rocm")

    def refusal(self, spec: MatmulSpec) -> str | None:
        return missing_package("triton")

    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        from .plain import PlainMatmul

        return PlainMatmul(spec, runtime)


class Dequantize(Kernel):
    priority = 20
    elements = DECODED
    standby = True
    needs_check = False  # nothing of it is compiled here

    def applies(self, spec: MatmulSpec) -> bool:
        return spec.device.type != "cpu"

    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        return DequantizingMatmul(spec, runtime)


class Cpu(Kernel):
    priority = 10
    elements = DECODED
    needs_check = False  # a check would compile paths that a short run never takes

    def applies(self, spec: MatmulSpec) -> bool:
        return spec.device.type == "cpu"

    def refusal(self, spec: MatmulSpec) -> str | None:
        return missing_package("numba")

    def quantizes_inputs(self, spec: MatmulSpec) -> bool:
        return not self.refusal(spec) and has_integer_matmul(spec)

    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        from .cpu.integer.kernel import IntegerMatmul
        from .cpu.kernel import CpuMatmul

        return (IntegerMatmul if has_integer_matmul(spec) else CpuMatmul)(spec, runtime)


class Reference(Kernel):
    priority = -math.inf
    needs_check = False

    def decodes(self, spec: MatmulSpec) -> bool:
        return True  # by the element type's own `decode`

    def applies(self, spec: MatmulSpec) -> bool:
        return True

    def build(self, spec: MatmulSpec, runtime: Runtime) -> MatmulKernel:
        return MatmulKernel(spec, runtime)
