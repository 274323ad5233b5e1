"""The launches of one call: routing, the input kernel, and the matmul."""

from functools import cached_property

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda.launch import Launcher
from qregistry.kernels.matmul.reference import WEIGHT_BUFFERS, Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime

from .constants import needs_input_kernel
from .inputs import Inputs
from .routing import Sorter
from .variant import KernelVariant, SizeClass


class Pipeline:
    """A variant's kernels for a size class. They take any N and any number of experts."""

    def __init__(self, spec: MatmulSpec, variant: type[KernelVariant], size: SizeClass) -> None:
        layout = spec.layout
        self.spec = spec
        self.n, self.experts = layout.n, layout.experts
        self.weights = [name if name in layout.buffers else None for name in WEIGHT_BUFFERS]
        self.variant = variant(spec, size)
        self.sorter = Sorter(layout.experts, spec.device) if size.routing == "sorted" else None
        needed = needs_input_kernel(spec) or self.variant.sorted_inputs
        self.inputs = self._inputs(aligned=True) if needed else None

    @cached_property
    def unaligned_inputs(self) -> Inputs:
        return self._inputs(aligned=False)

    def _inputs(self, aligned: bool) -> Inputs:
        variant = self.variant
        columns, sort = variant.constants.columns, variant.sorted_inputs
        return Inputs(self.spec, variant.operand, columns, sort, aligned)

    def kernels(self) -> list[Launcher]:
        """The launchers that a call with aligned inputs uses."""
        kernels = [self.variant.kernel]
        if self.inputs:
            kernels += [kernel for kernel, _ in self.inputs.launches]
        return [*kernels, self.sorter.kernel] if self.sorter else kernels

    def __call__(
        self,
        runtime: Runtime,
        x: Tensor,
        buffers: Buffers,
        bias: Tensor | None,
        experts: Tensor | None,
    ) -> Tensor:
        variant = self.variant
        stream = runtime.stream(self.spec.device)
        rows, address = x.shape[0], x.data_ptr()
        owners = table = order = input_scales = 0
        if experts is None:
            fan, blocks = 1, -(-rows // variant.block_rows)
        else:
            fan, rows = experts.shape[0] // rows, experts.shape[0]
            blocks = rows
            owners = table = experts.data_ptr()
            if self.sorter:
                routes = self.sorter(runtime, stream, experts, self.experts, variant.block_rows)
                _, table, order, blocks = routes
        inputs = self.unaligned_inputs if address % 16 else self.inputs
        if inputs:
            operands, scales = inputs(runtime, stream, x, buffers, rows, owners, order)
            address, fan = operands.data_ptr(), 1
            input_scales = 0 if scales is None else scales.data_ptr()
        y = runtime.empty(x, (rows, self.n))
        variant(
            runtime, x, stream, address,
            *[buffers[name].data_ptr() if name else 0 for name in self.weights],
            0 if bias is None else bias.data_ptr(), y.data_ptr(), input_scales, table, order,
            rows, self.n, self.experts, fan, blocks,
        )  # fmt: skip
        return y
