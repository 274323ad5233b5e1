"""The GPU kernels' host side: a pipeline for each size class, built and checked on first use."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ...arrays import Array, Tensor
from ...errors import warn
from .. import KernelFailure
from ..reference import Buffers, Problem, Product
from ..runtime import Runtime
from . import driver
from .check import check_helper, check_pipeline
from .expansion import Expander, Gradient
from .family import Size
from .pipeline import Pipeline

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
        except RuntimeError as error:  # the bindings find no driver, or the driver no device
            raise KernelFailure(error) from error
        self.plans: list[Plan | None] = [None] * 32  # by the exponent of the size class
        self.helpers: dict[type, Product] = {}
        self.reference = Product(problem, runtime)

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        if buffers["codes"].data_ptr() % 16:  # a view into someone's flat storage
            return self.reference(x, buffers, bias, experts)
        exponent = ((x if experts is None else experts).shape[0] - 1).bit_length()
        plan = self.plans[exponent]
        if plan is None:
            plan = self.plans[exponent] = self._plan(1 << exponent)
        return plan(x, buffers, bias, experts)

    def _plan(self, rows: int) -> Plan:
        """The first family that takes this size class, compiles, loads and passes the check."""
        problem, size = self.problem, Size.of(self.layout, rows, self.gpu.processors)
        for name in self.families:
            with self._giving_way(name.partition(":")[0]):
                family = pkgutil.resolve_name(f"{__package__}.{name}")
                if family.takes(problem, size):
                    pipeline = check_pipeline(Pipeline(problem, family, size), rows)
                    own = partial(pipeline, self.runtime)
                    if rows >= VENDOR_ROWS and self._suits_vendor(pipeline):
                        return partial(self._by_vendor, pipeline, own)
                    return own
        return self.reference

    def _suits_vendor(self, pipeline: Pipeline) -> bool:
        layout, form = self.layout, pipeline.product.form
        if pipeline.product.operand != "e4m3" or not form.direct or layout.experts:
            return False
        rows = not form.grouped and not form.input_group and layout.n % 16 == 0
        blocks = layout.scheme.weight.group == (128, 128) == (form.input_group, form.chunk)
        blocks &= layout.n % 128 == 0 and layout.width % 512 == 0
        plain = form.scale == "float32" and not form.second_scale and not layout.gathered
        return (rows or blocks) and plain and self.problem.dtype == "bfloat16"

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
            self.plans[(rows - 1).bit_length()] = own
            return own(x, buffers, bias, None)
        return y[:rows]

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        return self._helper(Expander, buffers).expand(buffers, start, stop)

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        return self._helper(Gradient, buffers).input_gradient(dy, buffers, experts)

    def _helper(self, kind: type[Expander | Gradient], buffers: Buffers) -> Product:
        if kind not in self.helpers:
            helper = self.reference
            with self._giving_way(kind.__name__.lower()):
                helper = check_helper(kind(self.problem, self.runtime))
            self.helpers[kind] = helper
        return self.reference if buffers["codes"].data_ptr() % 16 else self.helpers[kind]

    @contextmanager
    def _giving_way(self, kernel: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # compilers raise many types
            reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
            warn(f"the {kernel} kernel gives way on {self.problem.device}: {reason}")


class GluonProduct(TritonProduct):
    """Kernels with explicit layouts, and the portable one for the sizes that they leave."""

    families = ("few_rows:FewRows", "many_rows:ManyRows", *TritonProduct.families)
