"""The step on a GPU: five small launches for a dense block, beside its matmuls."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import triton

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.cache.cuda import CacheConstants
from qregistry.kernels.cache.reference import CacheSpec
from qregistry.kernels.cuda import launch
from qregistry.kernels.decoding.decoder import Matmul, Routing, Sizes
from qregistry.kernels.decoding.operands import AttentionOperands, RawNorm, Rows, StepKernels
from qregistry.kernels.runtime import Device, Runtime

from . import attention
from . import rows as row_kernels

SPLITS = 32  # programs that share one head's cached tokens, so that a long text fills the GPU
COLUMNS = 512  # of a row, in one program
APPENDED = 8  # rows of a prompt, in one program


class HeadConstants(NamedTuple):
    size: int
    width: int  # padded
    group: int
    norms: bool


class CudaStepKernels(StepKernels):
    most_rows = 4096

    def __init__(self, sizes: Sizes, like: Tensor, runtime: Runtime) -> None:
        super().__init__(sizes, like, runtime)
        self.device = runtime.device(like)

    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        return launch

    def multiply(
        self, role: str, matmuls: tuple[Matmul, ...], x: Tensor, experts: Tensor | None = None
    ) -> list[Tensor]:
        return [matmul(x, experts) for matmul in matmuls]

    def norm(
        self, rows: int, residual: int, delta: int, delta_norm: RawNorm, norm: RawNorm, out: int
    ) -> None:
        hidden = self.sizes.hidden
        block = triton.next_power_of_2(hidden)
        self._launch(
            row_kernels.norm, (rows, 1, 1), (residual, delta, *delta_norm, *norm, out),
            warps=min(max(block // 256, 1), 16),
            N=hidden, BLOCK=block, ADDS=bool(delta), DELTA_NORM=bool(delta_norm.weight),
        )  # fmt: skip

    def attend(
        self, operands: AttentionOperands, codec: CacheCodec | None, rows: int, skip: int, out: int
    ) -> None:
        sizes = self.sizes
        given = [x for each in operands for x in (each if isinstance(each, tuple) else [each])]
        spec = codec and CacheSpec((codec, codec), sizes.group, self.device, sizes.dtype)
        packed = CacheConstants.of(spec) if spec else None
        width = packed.padded if packed else max(16, triton.next_power_of_2(sizes.head))
        head = HeadConstants(sizes.head, width, sizes.group, bool(operands.q_norm.weight))
        is_small = width <= 128 and (packed or sizes.dtype != "float32")
        block = 64 if is_small else 32 if packed else 16
        if rows > 1:
            grid = ceil_div(rows, APPENDED), sizes.key_heads, 1
            self._launch(attention.append, grid, (*given, rows), H=head, F=packed, TOKENS=APPENDED)
        one_row = rows - skip == 1
        splits = SPLITS if one_row else 1
        queries = max(16, triton.next_power_of_2(sizes.group)) if one_row else block
        sums = self.buffer("sums", (sizes.heads, SPLITS, sizes.head), "float32").data_ptr()
        stats = self.buffer("stats", (sizes.heads, SPLITS, 2), "float32").data_ptr()
        self._launch(
            attention.attend,
            (ceil_div((rows - skip) * sizes.group, queries), sizes.key_heads, splits),
            (*given, rows, skip, sums, stats, out),
            H=head, F=packed, QUERIES=queries, BLOCK=block, SPLITS=splits, ONE_ROW=one_row,
        )  # fmt: skip
        if one_row:
            arguments = sums, stats, operands.values.table, out
            grid = sizes.heads, 1, 1
            self._launch(attention.merge, grid, arguments, H=head, F=packed, SPLITS=splits)

    def gate(self, activation: str, rows: int, width: int, gate: Rows, up: Rows, out: int) -> None:
        self._launch(
            row_kernels.gate, (rows, ceil_div(width, COLUMNS), 1), (*gate, *up, out),
            N=width, BLOCK=COLUMNS, GELU=activation == "gelu_tanh",
        )  # fmt: skip

    def route(
        self, routing: Routing, rows: int, logits: int, correction: int, experts: int, weights: int
    ) -> None:
        arguments = logits, correction, routing.least_sum, experts, weights
        self._launch(
            row_kernels.route, (rows, 1, 1), arguments, warps=1, dtype=routing.dtype,
            N=routing.experts, BLOCK=triton.next_power_of_2(routing.experts), TOP_K=routing.top_k,
        )  # fmt: skip

    def mix(self, top_k: int, rows: int, results: int, weights: int, shared: int, out: int) -> None:
        hidden = self.sizes.hidden
        self._launch(
            row_kernels.mix, (rows, ceil_div(hidden, COLUMNS), 1), (results, weights, shared, out),
            N=hidden, BLOCK=COLUMNS, TOP_K=top_k, SHARED=bool(shared),
        )  # fmt: skip

    def widen(self, count: int, source: int, out: int, counter: int, advance: int) -> None:
        grid = ceil_div(count, COLUMNS), 1, 1
        self._launch(row_kernels.widen, grid, (count, source, out, counter, advance), BLOCK=COLUMNS)

    def _launch(
        self,
        function: triton.JITFunction,
        grid: launch.Grid,
        arguments: tuple,
        warps: int = 4,
        dtype: str | None = None,
        **constants: object,
    ) -> None:
        launcher = _launcher(function, self.device, dtype or self.sizes.dtype, warps, **constants)
        launcher(grid, self.runtime.stream(self.device), *arguments)


@cache
def _launcher(
    function: triton.JITFunction, device: Device, dtype: str, warps: int, **constants: object
) -> launch.Launcher:
    return launch.build(program(function, device.capability, dtype, warps, constants), device)


def program(
    function: triton.JITFunction, capability: int, dtype: str, warps: int, constants: dict
) -> launch.Program:
    """Parameters have their types by name. A pointer into a row of any width may be unaligned."""
    kinds = [
        (launch.pointer(dtype), "Out Source Results Shared Delta Logits"),
        (launch.pointer(dtype, False), "Residual Gate Up Q K V Weight DeltaWeight QWeight KWeight"),
        ("*u8:16" if constants.get("F") else launch.pointer(dtype), "Keys Values"),
        ("*bf16:16", "KeyFields ValueFields"),
        ("*fp32:16", "Sums Stats Cos Sin KeyTable ValueTable Weights Floats"),
        ("*fp32", "Correction"),
        ("*i32:16", "Counter Partner Experts"),
    ]
    types = {name: kind for kind, names in kinds for name in names.split()}
    for name in function.arg_names:
        is_real = name.endswith(("epsilon", "offset", "scaling", "least_sum"))
        types.setdefault(name, "fp32" if is_real else "i32")
    overlap = capability >= 90
    options = {"num_warps": warps, "num_stages": 2, "launch_pdl": overlap}
    return launch.Program(function, types, constants | {"OVERLAP": overlap}, **options)
