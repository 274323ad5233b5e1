"""The step on a CPU. Its kernels become the stages of one program, which Python calls once."""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np

from qregistry.base.arrays import FLOATS, Tensor, ceil_div
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.cache.cpu import coding_of
from qregistry.kernels.cpu.attention import RawBuffer
from qregistry.kernels.cpu.attention_tiles import tiles
from qregistry.kernels.cpu.huge_pages import prefer_huge_pages
from qregistry.kernels.cpu.memory import TYPES
from qregistry.kernels.cpu.stages import ByAddress, Program, Stage
from qregistry.kernels.decoding.decoder import Matmul, PackedMatmul, Routing, Sizes
from qregistry.kernels.decoding.operands import (
    ACTIVATIONS,
    AttentionOperands,
    RawNorm,
    Rows,
    StepKernels,
)
from qregistry.kernels.matmul.cpu import bound, dense
from qregistry.kernels.matmul.cpu.kernel import CpuMatmul
from qregistry.kernels.runtime import Runtime

from . import attention, packed
from . import rows as stages

DENSE_ROWS = 4  # beyond these, the framework's matmul is faster for a float layer
BAND = 128  # queries of a prompt that share the decoding of keys and values
TASKS = 32  # among which one row's attention is split, at most
LEAST_PART = 2048  # values that are worth another thread


class CpuStepKernels(StepKernels):
    most_rows = 512

    def __init__(self, sizes: Sizes, like: Tensor, runtime: Runtime) -> None:
        super().__init__(sizes, like, runtime)
        self.kind = TYPES.index(sizes.dtype)
        self.threads = runtime.threads()
        self.work: list[Stage | Callable[[], None]] = []
        self.held: list[object] = []  # what the stages know only by address
        self.scratches: dict[int, np.ndarray] = {}

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        self.work, self.held, self.scratches = [], [], {}
        launch()
        prefer_huge_pages(self.buffers.values())
        calls: list = []
        for is_compiled, group in groupby(self.work, lambda each: isinstance(each, Stage)):
            work: list = list(group)
            calls += [partial(Program(work), self.threads)] if is_compiled else work
        return partial(_call_each, calls, self.held)

    def multiply(
        self, role: str, matmuls: tuple[Matmul, ...], x: Tensor, experts: Tensor | None = None
    ) -> list[Tensor]:
        tokens, dtype = x.shape[0], self.runtime.dtype(x)
        rows = tokens if experts is None else experts.shape[0]
        owners = 0 if experts is None else experts.data_ptr()
        results, preparing, multiplying = [], [], []
        for index, matmul in enumerate(matmuls):
            y = self.buffer(f"{role} {index}", (rows, matmul.shape[0]), dtype)
            results.append(y)
            if not (compiled := self._bind(matmul, rows)):
                size = rows * matmul.shape[0] * FLOATS[dtype].itemsize
                self.work.append(partial(_multiply_in_python, matmul, x, experts, y, size))
                continue
            self.held.append(compiled)
            scratch = self._scratch(index, compiled.scratch_size(rows, self.threads))
            job = bound.Job(x.data_ptr(), y.data_ptr(), rows, rows // tokens, owners, scratch)
            multiplying.append(stages.MatmulArguments(compiled.address, job))
            if compiled.needs_staging(rows, self.threads):
                preparing.append(multiplying[-1])
        for function, jobs in ((stages.prepare_inputs, preparing), (stages.multiply, multiplying)):
            self.work += [Stage(function, job, self.threads, i == 0) for i, job in enumerate(jobs)]
        return results

    def norm(
        self, rows: int, residual: int, delta: int, delta_norm: RawNorm, norm: RawNorm, out: int
    ) -> None:
        operands = self.sizes.hidden, rows, residual, delta, delta_norm, norm, out
        self._add(stages.norm, stages.NormArguments(self.kind, *operands), rows)

    def attend(
        self, operands: AttentionOperands, codec: CacheCodec | None, rows: int, skip: int, out: int
    ) -> None:
        sizes = self.sizes
        coding = coding_of(codec) if codec else (self.kind, 0, 0)
        keys, values = (
            RawBuffer(side.codes, side.fields, operands.capacity, sizes.head, *coding)
            for side in (operands.keys, operands.values)
        )
        loops = tiles(None if codec else sizes.dtype)
        band = max(BAND // sizes.group, 1)
        splits = max(TASKS // sizes.key_heads, 1) if rows - skip == 1 else 1
        shape = sizes.key_heads, splits, sizes.group, sizes.head + 2
        parts = self.buffer("parts", shape, "float32").data_ptr()
        arguments = attention.Arguments(
            operands, keys, values, _functions_of(codec), loops, self.kind,
            sizes.key_heads, sizes.group, rows, skip, band, splits, parts, out,
        )  # fmt: skip
        self._add(attention.append, arguments, rows)
        # A prompt's tasks differ in length, so threads take them one at a time.
        tasks = self.threads if rows - skip == 1 else ceil_div(rows - skip, band) * sizes.key_heads
        self.work.append(Stage(attention.attend, arguments, tasks))
        if splits > 1:
            self._add(attention.merge_spans, arguments, sizes.heads * sizes.head // LEAST_PART + 1)

    def gate(self, activation: str, rows: int, width: int, gate: Rows, up: Rows, out: int) -> None:
        operands = ACTIVATIONS.index(activation), rows, width, gate, up, out
        arguments = stages.GateArguments(self.kind, *operands)
        self._add(stages.gate, arguments, rows * width // stages.PIECE)

    def route(
        self, routing: Routing, rows: int, logits: int, correction: int, experts: int, weights: int
    ) -> None:
        settings = TYPES.index(routing.dtype), routing.experts, routing.top_k, routing.least_sum
        arguments = stages.RouteArguments(*settings, rows, logits, correction, experts, weights)
        self._add(stages.route, arguments, rows)

    def mix(self, top_k: int, rows: int, results: int, weights: int, shared: int, out: int) -> None:
        operands = self.sizes.hidden, top_k, rows, results, weights, shared, out
        self._add(stages.mix, stages.MixArguments(self.kind, *operands), rows)

    def widen(self, count: int, source: int, out: int, counter: int, advance: int) -> None:
        arguments = stages.WidenArguments(self.kind, count, source, out, counter, advance)
        self._add(stages.to_float32, arguments, count // LEAST_PART)

    def _add(self, function: ByAddress, arguments: tuple, most_parts: int) -> None:
        self.work.append(Stage(function, arguments, min(max(most_parts, 1), self.threads)))

    def _bind(self, matmul: Matmul, rows: int) -> bound.BoundMatmul | None:
        """None where the framework's matmul is faster, or the kernel needs Python."""
        if isinstance(matmul, PackedMatmul):
            kernel = matmul.kernel
            has_vendor = self.runtime.threaded_matmul and not kernel.layout.experts
            if has_vendor and isinstance(kernel, CpuMatmul) and rows >= kernel.vendor_rows:
                return None
            return kernel.bind(matmul.buffers, matmul.bias)
        if rows > DENSE_ROWS:
            return None
        return dense.bind(self.runtime, matmul.weight, matmul.bias, matmul.transposed)

    def _scratch(self, index: int, size: int) -> int:
        """Matmuls that run side by side have different indices."""
        if index not in self.scratches or len(self.scratches[index]) < size:
            self.scratches[index] = np.empty(size, np.uint8)
            self.held.append(self.scratches[index])
        return self.scratches[index].ctypes.data


def _functions_of(codec: CacheCodec | None) -> attention.Codec:
    if not codec:
        return attention.Codec()
    functions = packed.pack.address, packed.meet.address, packed.restore.address
    return attention.Codec(*functions, int(codec.lowest), int(codec.number.max))


def _multiply_in_python(
    matmul: Callable[[Tensor, Tensor | None], Tensor],
    x: Tensor,
    experts: Tensor | None,
    out: Tensor,
    size: int,
) -> None:
    result = matmul(x, experts).contiguous()
    ctypes.memmove(out.data_ptr(), result.data_ptr(), size)


def _call_each(calls: list[Callable[[], None]], held: object) -> None:
    for call in calls:
        call()
