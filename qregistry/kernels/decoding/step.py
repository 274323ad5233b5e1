"""Tokens through a decoder: a prompt's many rows, or one row whose launches are replayed."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from qregistry.base.arrays import FLOATS, Array, Tensor
from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.dispatch import Candidate, Dispatcher, KernelFailure, missing_package
from qregistry.kernels.runtime import Device

from .cache import BlockCache, StepCache
from .decoder import Attention, Decoder, Experts, Mlp, Norm, Rotation
from .operands import NO_WINDOW, AttentionOperands, Cached, Heads, RawNorm, Rows, StepKernels

ROOM = 1024  # tokens by which the cache grows; each token reads more than one growth copies

Launch = Callable[[], None]
Capture = Callable[[Launch], Launch]  # runs the launches once, and returns what replays them


def kernels_for(device: Device) -> type[StepKernels]:
    on_cpu = device.type == "cpu"
    if refusal := missing_package("numba") if on_cpu else cuda_refusal(device):
        raise KernelFailure(refusal)
    if on_cpu:
        from .cpu.kernels import CpuStepKernels

        return CpuStepKernels
    from .cuda.kernels import CudaStepKernels

    return CudaStepKernels


class Step:
    """Continues the text in a cache to at most `limit` tokens. It shares no state with others.

    Attributes:
        logits: float32 [1, vocabulary], after the last token that has run.
        captures: By mode. One row takes the first that works, since memory may run out at any time.
    """

    def __init__(
        self,
        decoder: Decoder,
        cache: StepCache,
        limit: int,
        captures: Sequence[tuple[str, Capture]],
    ) -> None:
        runtime, like = cache.runtime, decoder.norm.weight
        self.decoder = decoder
        self.cache = cache
        self.limit = limit
        self.captures = captures
        self.runtime = runtime
        self.device = runtime.device(like)
        self.make_kernels = partial(kernels_for(self.device), decoder.sizes, like, runtime)
        self.kernels = self.make_kernels()
        self.logits = runtime.empty(like, (1, decoder.sizes.vocabulary), "float32")
        self.counter = runtime.tensor(np.zeros(1, np.int32), like)
        self.token = runtime.empty(like, (1, decoder.sizes.hidden))
        self.token_values = runtime.array(self.token)
        self.positions = range(0)  # for which the cache has room, and the rotary tables have rows
        self.rotations: dict[str | None, Rotation] = {}
        self.replay: Launch | None = None

    def run(self, x: Array) -> None:
        """Add tokens to the text, from their embeddings [rows, hidden]."""
        rows = len(x)
        if self.cache.length + rows > self.positions.stop:
            self._make_room(rows)
        if rows > 1:
            residual = self.runtime.empty(self.token, x.shape)
            self.runtime.array(residual)[...] = x
            kernels = self.make_kernels()  # so that a prompt's buffers are freed
            kernels.record(_Pass(self, kernels, residual))()
        elif self.replay:
            self.token_values[...] = x
            self.replay()
        else:
            self.replay = self._run_and_record(x)
        self.cache.length += rows

    def _make_room(self, rows: int) -> None:
        decoder, start = self.decoder, self.cache.length
        assert start + rows <= self.limit
        self.replay = None
        self.positions = range(start, min(start + rows + ROOM, self.limit))
        self.cache.reserve(decoder, self.positions.stop)
        names = {block.attention.rotary for block in decoder.blocks}
        self.rotations = {
            name: decoder.rotation(name, self.positions, self.limit) for name in names
        }
        self.runtime.array(self.counter)[...] = 0

    def _run_and_record(self, x: Array) -> Launch:
        launch = self.kernels.record(_Pass(self, self.kernels, self.token))

        def attempt(capture: Capture) -> Launch:
            """An earlier one may have failed after the token had run."""
            self.token_values[...] = x
            self.runtime.array(self.counter)[...] = self.cache.length - self.positions.start
            return capture(launch)

        candidates = [Candidate(mode, partial(attempt, capture)) for mode, capture in self.captures]
        return Dispatcher[Launch]("decoding").choose(None, candidates, self.device, self.runtime)


def run_once(launch: Launch) -> Launch:
    """The `Capture` that makes no graph."""
    launch()
    return launch


class _Pass:
    """The launches that take the rows of `residual` through the decoder.

    It does not refer to its step, which would then outlive its text. A matmul's result is held
    until the kernel that reads it is under way.
    """

    def __init__(self, step: Step, kernels: StepKernels, residual: Tensor) -> None:
        self.kernels = kernels
        self.residual = residual
        self.decoder = step.decoder
        self.sizes = step.decoder.sizes
        self.item = FLOATS[self.sizes.dtype].itemsize
        self.caches = step.cache.blocks
        self.rotations = step.rotations
        self.start = step.positions.start
        self.counter = step.counter
        self.logits = step.logits

    def __call__(self) -> None:
        decoder, kernels, sizes = self.decoder, self.kernels, self.sizes
        rows = total = self.residual.shape[0]

        def add_and_norm(delta: Tensor | None, delta_norm: Norm | None, norm: Norm) -> Tensor:
            residual = self.residual.data_ptr() + (total - rows) * sizes.hidden * self.item
            out = kernels.buffer("normed", (rows, sizes.hidden))
            norms = RawNorm.of(delta_norm), RawNorm.of(norm)
            kernels.norm(rows, residual, _address(delta), *norms, out.data_ptr())
            return out

        delta, delta_norm = None, None
        for block, cache in zip(decoder.blocks, self.caches, strict=True):
            x = add_and_norm(delta, delta_norm, block.attention_norm)
            if cache is self.caches[-1]:
                rows = 1  # of the others, only keys and values are still needed
            delta = self._attention(block.attention, cache, x, rows)
            x = add_and_norm(delta, block.after_attention, block.mlp_norm)
            if isinstance(block.mlp, Experts):
                delta = self._experts(block.mlp, x)
            else:
                delta = self._mlp("mlp", block.mlp, x)
            delta_norm = block.after_mlp
        x = add_and_norm(delta, delta_norm, decoder.norm)
        (logits,) = kernels.multiply("head", (decoder.head,), x)
        self._widen(logits, self.logits, advance=total)

    def _attention(self, attention: Attention, cache: BlockCache, x: Tensor, rows: int) -> Tensor:
        """For the last `rows` of x."""
        kernels, sizes, packing = self.kernels, self.sizes, attention.packing
        results = kernels.multiply("qkv", attention.qkv, x)
        steps = [sizes.group * sizes.head, sizes.head, sizes.head]
        if attention.by_key_head:
            heads = [Heads(*each, sum(steps)) for each in self._columns(results, steps)]
        else:
            parts = self._columns(results, [sizes.key_heads * step for step in steps])
            heads = [Heads(*each, step) for each, step in zip(parts, steps, strict=True)]
        sides = [
            Cached(
                cache.codes[side].data_ptr(),
                cache.fields[side].data_ptr() if cache.fields else 0,
                packing.tables[side].data_ptr() if packing else 0,
            )
            for side in range(2)
        ]
        q_norm, k_norm = map(RawNorm.of, attention.head_norms or (None, None))
        cos, sin, partner = (table.data_ptr() for table in self.rotations[attention.rotary])
        operands = AttentionOperands(
            heads[0], heads[1], heads[2], q_norm, k_norm, cos, sin, partner, sides[0], sides[1],
            cache.capacity, self.start - cache.first, self.counter.data_ptr(),
            min(attention.window or NO_WINDOW, NO_WINDOW), attention.scaling,
        )  # fmt: skip
        out = kernels.buffer("attended", (rows, sizes.heads * sizes.head))
        total = x.shape[0]
        kernels.attend(
            operands, packing.codec if packing else None, total, total - rows, out.data_ptr()
        )
        return kernels.multiply("out", (attention.out,), out)[0]

    def _mlp(self, role: str, mlp: Mlp, x: Tensor, experts: Tensor | None = None) -> Tensor:
        results = self.kernels.multiply(f"{role} gate and up", mlp.gate_up, x, experts)
        rows, inner = results[0].shape[0], mlp.down.shape[1]
        gate, up = self._columns(results, [inner, inner])
        gated = self.kernels.buffer("gated", (rows, inner))
        self.kernels.gate(mlp.activation, rows, inner, gate, up, gated.data_ptr())
        return self.kernels.multiply(f"{role} down", (mlp.down,), gated, experts)[0]

    def _experts(self, block: Experts, x: Tensor) -> Tensor:
        kernels, routing = self.kernels, block.routing
        rows, hidden = x.shape
        router_input = x
        if routing.dtype != self.sizes.dtype:
            router_input = kernels.buffer("router's input", (rows, hidden), "float32")
            self._widen(x, router_input)
        (logits,) = kernels.multiply("router", (block.router,), router_input)
        experts = kernels.buffer("experts", (rows * routing.top_k,), "int32")
        weights = kernels.buffer("weights", (rows, routing.top_k), "float32").data_ptr()
        correction = block.correction.data_ptr()
        kernels.route(routing, rows, logits.data_ptr(), correction, experts.data_ptr(), weights)
        results = self._mlp("experts", block.stacks, x, experts)
        shared = self._mlp("shared", block.shared, x) if block.shared else None
        out = kernels.buffer("mixed", (rows, hidden))
        kernels.mix(
            routing.top_k, rows, results.data_ptr(), weights, _address(shared), out.data_ptr()
        )
        return out

    def _widen(self, source: Tensor, out: Tensor, advance: int = 0) -> None:
        count = source.shape[0] * source.shape[1]
        self.kernels.widen(
            count, source.data_ptr(), out.data_ptr(), self.counter.data_ptr(), advance
        )

    def _columns(self, results: list[Tensor], widths: list[int]) -> list[Rows]:
        """The parts of these widths, which are side by side in one result or each a result."""
        if len(results) > 1:
            return [Rows(each.data_ptr(), each.shape[1]) for each in results]
        address, stride = results[0].data_ptr(), results[0].shape[1]
        return [Rows(address + sum(widths[:i]) * self.item, stride) for i in range(len(widths))]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
