"""The cache's GPU kernel: one launch to append, one to read, and two to attend."""

from typing import NamedTuple

import triton

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.dispatch import KernelFailure
from qregistry.kernels.runtime import Runtime

from . import triton_kernels
from .reference import CacheKernel, CacheSpec
from .store import CacheBuffer, Tokens

# Tokens in a tile; for `merge`, the most parts into which a sequence is split.
TILES = {"append": 8, "read": 16, "attend": 64, "merge": 64}
PROGRAMS_PER_PROCESSOR = 3  # one wave, at 168 registers a thread


class CacheConstants(NamedTuple):
    """A spec as the kernels see it. `padded` and `members` round `size` and `group` up."""

    size: int
    padded: int
    width: int
    bits: int
    is_float: bool
    lowest: float
    highest: float
    gain: float
    fields: int
    stages: int
    norm: float
    group: int
    members: int

    @classmethod
    def of(cls, spec: CacheSpec) -> "CacheConstants":
        codec, number = spec.codecs[0], spec.codecs[0].number
        # Triton 3.6 multiplies unpacked 4-bit codes wrongly over fewer than 32 channels.
        padded = max(triton.next_power_of_2(codec.size), 32)
        # Before sm_89 no instruction converts E4M3, and its bits in a float16 mean 256 times less.
        gain = 256.0 if number.is_float and spec.device.capability < 89 else 1.0
        return cls(
            size=codec.size,
            padded=padded,
            width=codec.width,
            bits=number.bits,
            is_float=number.is_float,
            lowest=codec.lowest,
            highest=number.max,
            gain=gain,
            fields=codec.fields,
            stages=codec.block.bit_length() - 1,
            norm=codec.block**-0.5,
            group=spec.group,
            members=max(triton.next_power_of_2(spec.group), 16),
        )


def programs(spec: CacheSpec) -> dict[str, launch.Program]:
    floats = launch.pointer(spec.dtype, aligned=False)
    types = {
        **dict.fromkeys(("Keys", "Values", "Codes"), "*u8:16"),
        **dict.fromkeys(("KeyFields", "ValueFields", "Fields"), "*bf16:16"),
        **dict.fromkeys(("KeyTable", "ValueTable", "Table", "Sums"), "*fp32:16"),
        **dict.fromkeys(("NewKeys", "NewValues", "Queries", "Bias", "Out"), floats),
        **dict.fromkeys(("heads", "capacity", "start", "stop", "count", "span", "splits"), "i32"),
        **dict.fromkeys(("keeps", "biases", "mask_stride"), "i32"),
        "Stats": "*fp32",
        "Keep": "*u8",
        "factor": "fp32",
    }
    constants = CacheConstants.of(spec)
    limit = {"maxnreg": 168} if constants.padded * constants.members <= 2048 else {}
    return {
        name: launch.Program(
            getattr(triton_kernels, name), types, {"F": constants, "TILE": tile}, **limit
        )
        for name, tile in TILES.items()
    }


class CudaCacheKernel(CacheKernel):
    attends = True

    def __init__(self, spec: CacheSpec, runtime: Runtime, like: Tensor) -> None:
        keys, values = spec.codecs
        if keys != values or keys.size > 256 or spec.group > 64:
            raise KernelFailure(
                "it needs keys and values of one type and size, heads of at most 256, "
                "and at most 64 query heads to each"
            )
        super().__init__(spec, runtime, like)
        self.processors = driver.open_gpu(spec.device).processors
        self.launch = {
            name: launch.build(program, spec.device)
            for name, program in programs(spec).items()
            if spec.group or name in ("append", "read")
        }

    def append(self, tokens: Tokens, keys: Tensor, values: Tensor) -> None:
        batch, heads, count, _ = keys.shape
        grid = batch * heads * ceil_div(count, TILES["append"]), 2, 1
        cached = *tokens.keys.addresses(), *tokens.values.addresses(), heads, tokens.capacity
        self._run("append", grid, *cached, tokens.stop, count, keys.data_ptr(), values.data_ptr())

    def read(self, tokens: Tokens, buffer: CacheBuffer) -> Tensor:
        out = self.room_for(tokens, buffer)
        batch, heads, count, _ = out.shape
        if count:
            grid = batch * heads * ceil_div(count, TILES["read"]), 1, 1
            cached = *buffer.addresses(), heads, tokens.capacity
            self._run("read", grid, *cached, tokens.start, count, out.data_ptr())
        return out

    def attend(self, tokens: Tokens, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        batch, queries, _, size = query.shape
        heads = queries // self.spec.group
        count, tile = tokens.length, TILES["attend"]
        wanted = PROGRAMS_PER_PROCESSOR * self.processors // (batch * heads)
        span = ceil_div(count, min(max(wanted, 1), TILES["merge"]) * tile) * tile
        splits = ceil_div(count, span)
        masks = 0, 0, 0, 0, 0
        if mask is not None:
            given = mask.data_ptr(), count
            kinds = (*given, 0, 0) if self.runtime.dtype(mask) == "bool" else (0, 0, *given)
            masks = *kinds, count if mask.shape[0] > 1 else 0
        scratch = self.runtime.empty(query, (size + 2, batch * queries * splits), "float32")
        parts = scratch.data_ptr(), scratch.data_ptr() + 4 * size * scratch.shape[1]
        out = self.runtime.empty(query, (batch, 1, queries, size))
        *values, table = tokens.values.addresses()
        cached = *tokens.keys.addresses(), *values, heads, tokens.capacity, tokens.start, count
        grid = batch * heads, splits, 1
        self._run("attend", grid, *cached, span, query.data_ptr(), scale, *masks, *parts)
        self._run("merge", (batch * queries, 1, 1), *parts, table, heads, splits, out.data_ptr())
        return out

    def _run(self, name: str, grid: launch.Grid, *arguments: float) -> None:
        self.launch[name](grid, self.runtime.stream(self.spec.device), *arguments)
