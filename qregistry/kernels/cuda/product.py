"""The GPU kernels' host side: a pipeline for each size class, built and checked on first use."""

import pkgutil
from collections.abc import Callable
from functools import cached_property, partial

from ...arrays import Array, Tensor, ceil_div
from ...errors import warn
from ...hadamard import rotate
from ...layout import STRIP, TILE
from .. import KernelFailure
from ..reference import Buffers, Problem, Product
from ..runtime import Runtime
from . import driver, expansion, launch
from .check import check
from .family import Size
from .form import WEIGHTS
from .pipeline import Pipeline
from .routing import Sorter

Plan = Callable[[Tensor, Buffers, Tensor | None, Tensor | None], Tensor]
VENDOR_ROWS = 256  # from this size class on, cuBLAS has the faster FP8 product


class TritonProduct(Product):
    """The portable kernel alone."""

    # By name, so that a release of Triton which cannot import one still leaves the others.
    families: tuple[str, ...] = ("portable:Portable",)

    def __init__(self, problem: Problem, runtime: Runtime) -> None:
        super().__init__(problem, runtime)
        try:
            self.gpu = driver.open_gpu(problem.device)
        except RuntimeError as error:
            raise KernelFailure(error) from error
        self.plans: list[Plan | None] = [None] * 32  # by the exponent of the size class

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        if buffers["codes"].data_ptr() % 16:  # a view into someone's flat storage
            return self._by_reference(x, buffers, bias, experts)
        exponent = ((x if experts is None else experts).shape[0] - 1).bit_length()
        plan = self.plans[exponent]
        if plan is None:
            plan = self.plans[exponent] = self._plan(1 << exponent)
        return plan(x, buffers, bias, experts)

    @cached_property
    def _by_reference(self) -> Product:
        return Product(self.problem, self.runtime)

    def _plan(self, rows: int) -> Plan:
        """The first family that takes this size class, compiles, loads and passes the check."""
        problem, size = self.problem, Size.of(self.layout, rows, self.gpu.processors)
        for name in self.families:
            try:
                family = pkgutil.resolve_name(f"{__package__}.{name}")
                if not family.takes(problem, size):
                    continue
                pipeline = Pipeline(problem, family, size)
                check(pipeline, rows)
            except Exception as error:  # compilers raise many types
                reason = str(error).strip().splitlines()[-1:] or [type(error).__name__]
                kernel = name.partition(":")[0]
                warn(f"the {kernel} kernel gives way on {problem.device}: {reason[0]}")
                continue
            own = partial(pipeline, self.runtime)
            if rows >= VENDOR_ROWS and self._suits_vendor(pipeline):
                return partial(self._by_vendor, pipeline, own)
            return own
        return self._by_reference

    def _suits_vendor(self, pipeline: Pipeline) -> bool:
        layout, form = self.layout, pipeline.product.form
        if pipeline.product.operand != "e4m3" or not form.direct or layout.experts:
            return False
        rows = not form.grouped and not form.input_group and layout.n % 16 == 0
        blocks = layout.scheme.weight.group == (128, 128) and form.input_group == 128
        blocks &= layout.n % 128 == 0 and layout.width % 512 == 0
        plain = form.scale == "float32" and not form.second_scale and not layout.gathered
        return (rows or blocks) and plain and self.problem.dtype == "bfloat16"

    def _by_vendor(
        self, pipeline: Pipeline, own: Plan, x: Tensor, buffers: Buffers, bias: Tensor, _: None
    ) -> Tensor:
        runtime, rows = self.runtime, x.shape[0]
        inputs = pipeline.unaligned_inputs if x.data_ptr() % 16 else pipeline.inputs
        assert inputs is not None
        operands = inputs(runtime, runtime.stream(self.problem.device), x, buffers, rows)
        codes = buffers["codes"][: self.layout.n]
        y = runtime.scaled_matmul(*operands, codes, buffers["scales"], bias)
        if y is None:
            self.plans[(rows - 1).bit_length()] = own
            return own(x, buffers, bias, None)
        return y[:rows]

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        if buffers["codes"].data_ptr() % 16:
            return super().expand(buffers, start, stop)
        layout, runtime = self.layout, self.runtime
        out = runtime.empty(buffers["codes"], (stop - start, layout.k), "float32")
        grid = ceil_div(stop - start, TILE), layout.width // STRIP, 1
        arguments = out.data_ptr(), *self._weights(buffers), layout.n, start, stop
        self._expand(grid, runtime.stream(self.problem.device), *arguments)
        return runtime.array(out)

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        if buffers["codes"].data_ptr() % 16:
            return super().input_gradient(dy, buffers, experts)
        layout, runtime, scheme = self.layout, self.runtime, self.layout.scheme
        rows, stream = dy.shape[0], runtime.stream(self.problem.device)
        table, order, blocks = 0, 0, ceil_div(rows, expansion.GRADIENT_ROWS)
        if experts is not None:
            routes = self._sorter(runtime, stream, experts, layout.experts, expansion.GRADIENT_ROWS)
            _, table, order, blocks = routes
        dx = runtime.empty(dy, (rows, layout.k), self._gradient_type)
        self._gradient(
            (blocks, layout.width // STRIP, 1), stream, dx.data_ptr(), *self._weights(buffers),
            dy.data_ptr(), table, order, rows, layout.n, layout.experts,
        )  # fmt: skip
        if not (scheme.hadamard or scheme.column_scale):
            return dx
        values = rotate(runtime.array(dx), scheme.hadamard)
        if scheme.column_scale:
            values *= self.per_row("column_scale", buffers, experts)
        return runtime.tensor(values, dy, self.problem.dtype)

    def _weights(self, buffers: Buffers) -> list[int]:
        own = self.layout.buffers
        return [buffers[name].data_ptr() if name in own else 0 for name in (*WEIGHTS, "columns")]

    @cached_property
    def _expand(self) -> launch.Launcher:
        return expansion.build(self.problem, expansion.expand, "float32")

    @cached_property
    def _gradient_type(self) -> str:
        scheme = self.layout.scheme
        return "float32" if scheme.hadamard or scheme.column_scale else self.problem.dtype

    @cached_property
    def _gradient(self) -> launch.Launcher:
        return expansion.build(self.problem, expansion.gradient, self._gradient_type)

    @cached_property
    def _sorter(self) -> Sorter:
        return Sorter(self.layout.experts, self.problem.device)


class GluonProduct(TritonProduct):
    """Kernels with explicit layouts, and the portable one for the sizes that they leave."""

    families = ("few_rows:FewRows", "many_rows:ManyRows", *TritonProduct.families)
