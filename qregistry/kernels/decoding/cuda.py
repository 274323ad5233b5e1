"""The step's GPU kernels: five small launches for a block."""
# mypy: allow-untyped-defs

from functools import cache

import triton
import triton.language as tl

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda import launch
from qregistry.kernels.cuda.attention import LOWEST, merge_parts, online_softmax, store_parts
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.runtime import Device, Runtime

from .decoder import Sizes

SPLITS = 32  # programs that share one head's cached positions, so that a long text fills the GPU
GATE_BLOCK = 512


class CudaStepKernels:
    """As `CpuStepKernels`."""

    def __init__(self, sizes: Sizes, like: Tensor, runtime: Runtime) -> None:
        self.sizes = sizes
        self.runtime = runtime
        self.device = runtime.device(like)
        self.launchers = _launchers(sizes, self.device)
        self.sums = runtime.empty(like, (sizes.heads, SPLITS, sizes.head), "float32")
        self.stats = runtime.empty(like, (sizes.heads, SPLITS, 2), "float32")

    @staticmethod
    def linear(runtime: Runtime, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = runtime.empty(x, (1, weight.shape[0]))
        runtime.matmul(x, weight, bias, out)
        return out

    def norm(self, *arguments: float) -> None:
        self._launch("norm", (1, 1, 1), *arguments)

    def gate(self, *arguments: int) -> None:
        self._launch("gate", (triton.cdiv(self.sizes.inner, GATE_BLOCK), 1, 1), *arguments)

    def attend(
        self, qkv: tuple, cache: tuple, rotation: tuple, norms: tuple, scaling: float, out: int
    ) -> None:
        parts = self.sums.data_ptr(), self.stats.data_ptr()
        grid = self.sizes.key_heads, SPLITS, 1
        self._launch("attend", grid, *qkv, *cache, *rotation, *norms, scaling, *parts)
        self._launch("merge", (self.sizes.heads, 1, 1), *parts, out)

    def _launch(self, name: str, grid: launch.Grid, *arguments: float) -> None:
        self.launchers[name](grid, self.runtime.stream(self.device), *arguments)


def programs(sizes: Sizes, capability: int) -> dict[str, launch.Program]:
    overlap = capability >= 90
    group = sizes.heads // sizes.key_heads
    width = max(16, triton.next_power_of_2(sizes.head))
    hidden = triton.next_power_of_2(sizes.hidden)
    vectors = "Residual Delta Out Gate Up Q K V Keys Values Cos Sin"
    types = dict.fromkeys(vectors.split(), launch.pointer(sizes.dtype))
    types |= dict.fromkeys(("Weight", "QWeight", "KWeight"), launch.pointer(sizes.dtype, False))
    types |= dict.fromkeys(("epsilon", "q_epsilon", "k_epsilon", "scaling"), "fp32")
    types |= dict.fromkeys(("Sums", "Stats"), launch.pointer("float32"))
    types |= dict.fromkeys(("Position", "Partner"), launch.pointer("int32")) | {"capacity": "i32"}

    def program(function: triton.JITFunction, warps: int, **constants: int) -> launch.Program:
        options = {"num_warps": warps, "num_stages": 2, "launch_pdl": overlap}
        return launch.Program(function, types, constants | {"OVERLAP": overlap}, **options)

    head = {"SIZE": sizes.head, "WIDTH": width, "SPLITS": SPLITS}
    return {
        "norm": program(_norm, min(max(hidden // 256, 1), 16), N=sizes.hidden, BLOCK=hidden),
        "gate": program(_gate, 4, N=sizes.inner, BLOCK=GATE_BLOCK),
        "attend": program(
            _attend,
            4,
            GROUP=group,
            ROWS=max(16, triton.next_power_of_2(group)),
            BLOCK=64 if width <= 128 and sizes.dtype != "float32" else 16,
            NORMS=sizes.head_norms,
            **head,
        ),
        "merge": program(_merge, 4, **head),
    }


@cache
def _launchers(sizes: Sizes, device: Device) -> dict[str, launch.Launcher]:
    each = programs(sizes, device.capability)
    return {name: launch.build(program, device) for name, program in each.items()}


@triton.jit
def _take_turn(OVERLAP: tl.constexpr):
    """Lets the next matmul start fetching its weights, and waits for the previous one."""
    admit_next(OVERLAP)
    await_inputs(OVERLAP)


@triton.jit
def _norm(
    Residual,
    Delta,
    Weight,
    epsilon,
    Out,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    i = tl.arange(0, BLOCK)
    weight = tl.load(Weight + i, i < N, 0.0).to(tl.float32)
    _take_turn(OVERLAP)
    x = tl.load(Residual + i, i < N, 0.0).to(tl.float32)
    x += tl.load(Delta + i, i < N, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / N + epsilon) * weight
    tl.debug_barrier()  # several threads may have read each element
    tl.store(Residual + i, x.to(Out.dtype.element_ty), i < N)
    tl.store(Out + i, y.to(Out.dtype.element_ty), i < N)


@triton.jit
def _gate(Gate, Up, Out, N: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _take_turn(OVERLAP)
    gate = tl.load(Gate + i, i < N, 0.0).to(tl.float32)
    up = tl.load(Up + i, i < N, 0.0).to(tl.float32)
    tl.store(Out + i, (gate / (1 + tl.exp(-gate)) * up).to(Out.dtype.element_ty), i < N)


@triton.jit
def _rotated(
    Heads, mask, d, partner, cos, sin, Weight, epsilon, SIZE: tl.constexpr, NORMS: tl.constexpr
):
    """[heads, WIDTH], from a column of pointers to the heads."""
    x = tl.load(Heads + d, mask, 0.0).to(tl.float32)
    other = tl.load(Heads + partner, mask, 0.0).to(tl.float32)
    if NORMS:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        x *= scale * tl.load(Weight + d, d < SIZE, 0.0).to(tl.float32)
        other *= scale * tl.load(Weight + partner).to(tl.float32)
    return tl.where(mask, x * cos + other * sin, 0.0).to(Heads.dtype.element_ty)


@triton.jit
def _attend(
    Q, K, V, Keys, Values, capacity, Position, Cos, Sin, Partner,
    QWeight, q_epsilon, KWeight, k_epsilon, scaling, Sums, Stats,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, NORMS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A key head's queries over every SPLITS-th block of positions."""
    head, split = tl.program_id(0), tl.program_id(1)
    d, row = tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)
    query, real = head * GROUP + row, (row < GROUP)[:, None] & (d < SIZE)
    Keys += head.to(tl.int64) * capacity * SIZE
    Values += head.to(tl.int64) * capacity * SIZE
    _take_turn(OVERLAP)
    now = tl.load(Position)
    top = tl.full([ROWS], LOWEST, tl.float32)
    total, sums = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)
    if split * BLOCK <= now:
        partner = tl.load(Partner + d, d < SIZE, 0)
        cos = tl.load(Cos + now * SIZE + d, d < SIZE, 0.0).to(tl.float32)
        sin = tl.load(Sin + now * SIZE + d, d < SIZE, 0.0).to(tl.float32)
        queries = Q + query[:, None] * SIZE
        q = _rotated(queries, real, d, partner, cos, sin, QWeight, q_epsilon, SIZE, NORMS)
        if now // BLOCK % SPLITS == split:  # only this program reads the new position
            own = K + head * SIZE + tl.zeros([1, 1], tl.int32)
            key = _rotated(own, d < SIZE, d, partner, cos, sin, KWeight, k_epsilon, SIZE, NORMS)
            tl.store(Keys + now * SIZE + d, key, d < SIZE)
            tl.store(Values + now * SIZE + d, tl.load(V + head * SIZE + d, d < SIZE), d < SIZE)
        tl.debug_barrier()
        for start in range(split * BLOCK, now + 1, SPLITS * BLOCK):
            t = start + tl.arange(0, BLOCK)
            at, cached = t[:, None] * SIZE + d, (t <= now)[:, None] & (d < SIZE)
            keys, values = tl.load(Keys + at, cached, 0.0), tl.load(Values + at, cached, 0.0)
            logits = tl.dot(q, tl.trans(keys), input_precision="ieee") * scaling
            logits = tl.where((t <= now)[None, :], logits, float("-inf"))
            weights, decay, top, total = online_softmax(logits, top, total)
            sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], "ieee")
    store_parts(Sums, Stats, query * SPLITS + split, row < GROUP, sums, top, total, SIZE)


@triton.jit
def _merge(
    Sums, Stats, Out,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, d = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    _take_turn(OVERLAP)
    out = merge_parts(Sums, Stats, head, SPLITS, SIZE, WIDTH, SPLITS)
    tl.store(Out + head * SIZE + d, out.to(Out.dtype.element_ty), d < SIZE)
