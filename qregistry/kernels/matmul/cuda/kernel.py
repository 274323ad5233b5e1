"""The GPU kernels' host side: a pipeline for each size class, built and checked on first use."""

import pkgutil
from collections.abc import Callable
from functools import partial

from qregistry.base.arrays import Array, Tensor
from qregistry.kernels.cuda import driver
from qregistry.kernels.dispatch import Candidate, Dispatcher, warn_of_fallback
from qregistry.kernels.matmul.dequantize import DequantizingMatmul
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime

from .check import check_helper, check_pipeline
from .expanded import Expanded, ExpandedPipeline
from .expansion import Expander, Gradient
from .form import constants_of, operand_of
from .pipeline import Pipeline
from .variant import SizeClass

Plan = Callable[[Tensor, Buffers, Tensor | None, Tensor | None], Tensor]
VENDOR_ROWS = 256  # from this size class on, cuBLAS has the faster FP8 product


class TritonMatmul(MatmulKernel):
    """The kernels that need no Gluon."""

    # By name, so that a release of Triton which cannot import one still leaves the others.
    families: tuple[str, ...] = ("expanded:Expanded", "portable:Portable")

    def __init__(self, problem: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(problem, runtime)
        self.gpu = driver.open_gpu(problem.device)
        self.plans = Dispatcher[Plan]("matmul")  # by size class
        self.helpers = Dispatcher[MatmulKernel]("matmul")
        self.fallback = DequantizingMatmul(problem, runtime)

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        if buffers["codes"].data_ptr() % 16:
            return self._unaligned()(x, buffers, bias, experts)
        rows = 1 << ((x if experts is None else experts).shape[0] - 1).bit_length()
        plan = self.plans.chosen.get(rows) or self._plan(rows)
        return plan(x, buffers, bias, experts)

    def _plan(self, rows: int) -> Plan:
        """The first family that takes this size class, compiles, loads and passes the check."""
        each: list[Candidate[Plan]] = [
            Candidate(name.partition(":")[0], partial(self._build, name, rows))
            for name in self.families
        ]
        each.append(Candidate("dequantize", lambda: self.fallback))
        return self.plans.choose(rows, each, self.problem.device, self.runtime)

    def _build(self, name: str, rows: int) -> Plan | None:
        problem, size = self.problem, SizeClass.of(self.layout, rows, self.gpu.processors)
        family = pkgutil.resolve_name(f"{__package__}.{name}")
        by_vendor = rows >= VENDOR_ROWS and self._suits_vendor()
        if not family.takes(problem, size) or (by_vendor and family is Expanded):
            return None
        kind = ExpandedPipeline if family is Expanded else Pipeline
        pipeline = check_pipeline(kind(problem, family, size), rows)
        own = partial(pipeline, self.runtime)
        return partial(self._by_vendor, pipeline, own) if by_vendor else own

    def _suits_vendor(self) -> bool:
        """Whether the framework can lend its FP8 product."""
        layout, operand = self.layout, operand_of(self.problem)
        form = constants_of(self.problem, operand, "dense")
        if operand != "e4m3" or not form.direct or layout.experts:
            return False
        rows = not form.grouped and not form.input_group and layout.n % 16 == 0
        blocks = layout.scheme.weight.group == (128, 128) == (form.input_group, form.chunk)
        blocks &= layout.n % 128 == 0 and layout.width % 512 == 0
        plain = form.scale == "float32" and not form.second_scale and not layout.gathered
        fits = (rows or blocks) and plain and self.problem.dtype == "bfloat16"
        return fits and self.runtime.has_scaled_matmul(self.problem.device, blocks)

    def _by_vendor(
        self, pipeline: Pipeline, own: Plan, x: Tensor, buffers: Buffers, bias: Tensor, _: None
    ) -> Tensor:
        runtime, rows = self.runtime, x.shape[0]
        inputs = pipeline.unaligned_inputs if x.data_ptr() % 16 else pipeline.inputs
        assert inputs is not None
        operands, scales = inputs(runtime, runtime.stream(self.problem.device), x, buffers, rows)
        assert scales is not None
        codes, scales = buffers["codes"][: self.layout.n], scales[: inputs.scale_groups]
        y = runtime.scaled_matmul(operands, scales, codes, buffers["scales"], bias)
        if y is None:
            self.plans.chosen[1 << (rows - 1).bit_length()] = own
            reason = "cuBLAS does not take these FP8 scales"
            warn_of_fallback("matmul", "vendor", self.problem.device, reason, pipeline.product.name)
            return own(x, buffers, bias, None)
        return y[:rows]

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        helper = self._unaligned() if buffers["codes"].data_ptr() % 16 else self._helper(Expander)
        return helper.expand(buffers, start, stop)

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        helper = self._unaligned() if buffers["codes"].data_ptr() % 16 else self._helper(Gradient)
        return helper.input_gradient(dy, buffers, experts)

    def _helper(self, kind: type[Expander | Gradient]) -> MatmulKernel:
        problem, runtime = self.problem, self.runtime
        name = kind.__name__.lower()
        each = (
            Candidate[MatmulKernel](name, lambda: check_helper(kind(problem, runtime))),
            Candidate[MatmulKernel]("dequantize", lambda: self.fallback),
        )
        return self.helpers.choose(name, each, problem.device, runtime)

    def _unaligned(self) -> MatmulKernel:
        reason = "a layer's codes lie in a flat buffer, at an address that is no multiple of 16"
        warn_of_fallback("matmul", "triton", self.problem.device, reason, "dequantize")
        return self.fallback


class GluonMatmul(TritonMatmul):
    """Kernels with explicit layouts, and the portable one for the sizes that they leave."""

    families = (
        "few_rows:FewRows",
        "many_rows:ManyRows",
        "expanded:Expanded",
        "tiled:Tiled",
        "portable:Portable",
    )
