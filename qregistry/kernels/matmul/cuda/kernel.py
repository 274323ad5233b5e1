"""The GPU kernels' host side: a pipeline for each size class, built and checked on first use."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda import driver
from qregistry.kernels.dispatch import Candidate, Dispatcher, warn_of_fallback
from qregistry.kernels.matmul.dequantize import DequantizingMatmul
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime

from .check import check_gradient, check_pipeline
from .constants import constants_of, operand_of
from .expanded import Expanded, ExpandedPipeline
from .expansion import Gradient
from .pipeline import Pipeline
from .portable import Portable
from .variant import KernelVariant, SizeClass

Call = Callable[[Tensor, Buffers, Tensor | None, Tensor | None], Tensor]
Loader = Callable[[], type[KernelVariant]]
VENDOR_ROWS = 256  # from this size class on, cuBLAS has the faster FP8 matmul


# Imported one by one, so that a release of Triton which cannot import one still leaves the others.
def _few_rows() -> type[KernelVariant]:
    from .few_rows import FewRows

    return FewRows


def _many_rows() -> type[KernelVariant]:
    from .many_rows import ManyRows

    return ManyRows


def _tcgen05() -> type[KernelVariant]:
    from .tcgen05 import Tcgen05

    return Tcgen05


def _tiled() -> type[KernelVariant]:
    from .tiled import Tiled

    return Tiled


class TritonMatmul(MatmulKernel):
    """The variants that need no Gluon."""

    variants: ClassVar[dict[str, Loader]] = {
        "expanded": lambda: Expanded,
        "portable": lambda: Portable,
    }

    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        self.gpu = driver.open_gpu(spec.device)
        self.calls = Dispatcher[Call]("matmul")  # by size class
        self.gradients = Dispatcher[MatmulKernel]("matmul")
        self.fallback = DequantizingMatmul(spec, runtime)

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        if buffers["codes"].data_ptr() % 16:
            return self._unaligned()(x, buffers, bias, experts)
        rows = 1 << ((x if experts is None else experts).shape[0] - 1).bit_length()
        call = self.calls.chosen.get(rows) or self._choose(rows)
        return call(x, buffers, bias, experts)

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        if buffers["codes"].data_ptr() % 16:
            return self._unaligned().input_gradient(dy, buffers, experts)
        candidates: list[Candidate] = [
            Candidate("gradient", partial(Gradient, self.spec, self.runtime), check=check_gradient),
            Candidate("dequantize", lambda: self.fallback),
        ]
        kernel = self.gradients.choose((), candidates, self.spec.device, self.runtime)
        return kernel.input_gradient(dy, buffers, experts)

    def _choose(self, rows: int) -> Call:
        """The first variant that takes this size class, compiles, loads and passes the check."""
        candidates = [
            Candidate(name, partial(self._build, load, rows))
            for name, load in self.variants.items()
        ]
        candidates.append(Candidate("dequantize", lambda: self.fallback))
        return self.calls.choose(rows, candidates, self.spec.device, self.runtime)

    def _build(self, load: Loader, rows: int) -> Call | None:
        variant = load()
        size = SizeClass.of(self.layout, rows, self.gpu.processors)
        by_vendor = rows >= VENDOR_ROWS and self._suits_vendor()
        if not variant.takes(self.spec, size) or (by_vendor and not variant.multiplies_codes):
            return None
        pipeline = (ExpandedPipeline if variant is Expanded else Pipeline)(self.spec, variant, size)
        check_pipeline(pipeline, rows)
        if by_vendor:
            return partial(self._by_vendor, pipeline)
        return partial(pipeline, self.runtime)

    def _suits_vendor(self) -> bool:
        """Whether the framework can lend its FP8 matmul."""
        layout, operand = self.layout, operand_of(self.spec)
        constants = constants_of(self.spec, operand, "dense")
        if operand != "e4m3" or not constants.direct or layout.experts:
            return False
        rows = not constants.grouped and not constants.input_group and layout.n % 16 == 0
        blocks = (
            layout.scheme.weight.group == (128, 128) == (constants.input_group, constants.chunk)
        )
        blocks &= layout.n % 128 == 0 and layout.width % 512 == 0
        plain = constants.scale == "float32" and not constants.second_scale and not layout.gathered
        fits = (rows or blocks) and plain and self.spec.dtype == "bfloat16"
        return fits and self.runtime.has_scaled_matmul(self.spec.device, blocks)

    def _by_vendor(
        self, pipeline: Pipeline, x: Tensor, buffers: Buffers, bias: Tensor | None, _: Tensor | None
    ) -> Tensor:
        runtime, rows = self.runtime, x.shape[0]
        inputs = pipeline.unaligned_inputs if x.data_ptr() % 16 else pipeline.inputs
        assert inputs is not None
        operands, scales = inputs(runtime, runtime.stream(self.spec.device), x, buffers, rows)
        assert scales is not None
        codes, scales = buffers["codes"][: self.layout.n], scales[: inputs.scale_groups]
        y = runtime.scaled_matmul(operands, scales, codes, buffers["scales"], bias)
        if y is None:
            self.calls.chosen[1 << (rows - 1).bit_length()] = partial(pipeline, runtime)
            reason = "cuBLAS does not take these FP8 scales"
            warn_of_fallback("matmul", "vendor", self.spec.device, reason, pipeline.variant.name)
            return pipeline(runtime, x, buffers, bias, None)
        return y[:rows]

    def _unaligned(self) -> MatmulKernel:
        reason = "a layer's codes lie in a flat buffer, at an address that is no multiple of 16"
        warn_of_fallback("matmul", "triton", self.spec.device, reason, "dequantize")
        return self.fallback


class GluonMatmul(TritonMatmul):
    """Kernels with explicit layouts, and the portable one for the sizes that they leave."""

    variants: ClassVar[dict[str, Loader]] = {
        "few_rows": _few_rows,
        "many_rows": _many_rows,
        "tcgen05": _tcgen05,
        "expanded": lambda: Expanded,
        "tiled": _tiled,
        "portable": lambda: Portable,
    }
