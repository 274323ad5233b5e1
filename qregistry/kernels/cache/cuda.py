"""The cache's GPU kernel: one launch to append, one to read, and two to attend."""

from typing import NamedTuple

import numpy as np
import triton

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels import KernelFailure
from qregistry.kernels.cuda import driver, launch
from qregistry.kernels.runtime import Runtime

from . import triton_kernels
from .codec import dynamic_table, static_table
from .reference import CacheKernel, CacheSpec
from .store import CacheBuffer, Tokens

# Tokens in a tile; for `merge`, the most parts into which a sequence is split.
TILES = {"append": 8, "read": 16, "attend": 64, "merge": 64}
PROGRAMS_PER_PROCESSOR = 3  # one wave, at 168 registers a thread


class CacheConstants(NamedTuple):
    """A problem as the kernels see it. `padded` and `members` round `size` and `group` up."""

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
    def of(cls, problem: CacheSpec) -> "CacheConstants":
        codec, number = problem.codecs[0], problem.codecs[0].number
        # Triton 3.6 multiplies unpacked 4-bit codes wrongly over fewer than 32 channels.
        padded = max(triton.next_power_of_2(codec.size), 32)
        members = max(triton.next_power_of_2(problem.group), 16)
        # Before sm_89 no instruction converts E4M3, and its bits in a float16 mean 256 times less.
        gain = 256.0 if number.is_float and problem.device.capability < 89 else 1.0
        return cls(
            *(codec.size, padded, codec.width, number.bits, number.is_float, codec.lowest),
            *(number.max, gain, codec.fields),
            *(codec.block.bit_length() - 1, codec.block**-0.5, problem.group, members),
        )


def programs(problem: CacheSpec) -> dict[str, launch.Program]:
    floats = launch.pointer(problem.dtype, aligned=False)
    types = {
        **dict.fromkeys(("Keys", "Values", "Codes"), "*u8:16"),
        **dict.fromkeys(("KeyFields", "ValueFields", "Fields"), "*bf16:16"),
        **dict.fromkeys(("KeyTable", "ValueTable", "Table", "Parts"), "*fp32:16"),
        **dict.fromkeys(("NewKeys", "NewValues", "Queries", "Bias", "Out"), floats),
        **dict.fromkeys(("heads", "capacity", "start", "stop", "count", "span", "splits"), "i32"),
        **dict.fromkeys(("keeps", "biases", "mask_stride"), "i32"),
        "Keep": "*u8",
        "factor": "fp32",
    }
    form = CacheConstants.of(problem)
    limit = {"maxnreg": 168} if form.padded * form.members <= 2048 else {}
    return {
        name: launch.Program(
            getattr(triton_kernels, name), types, {"F": form, "TILE": tile}, **limit
        )
        for name, tile in TILES.items()
    }


class CudaCacheKernel(CacheKernel):
    attends = True
    needs = (
        "keys and values of one type and size, heads of at most 256, "
        "and at most 64 query heads to each"
    )

    @staticmethod
    def accepts(problem: CacheSpec) -> bool:
        keys, values = problem.codecs
        return keys == values and keys.size <= 256 and problem.group <= 64

    def __init__(self, problem: CacheSpec, runtime: Runtime, like: Tensor) -> None:
        super().__init__(problem, runtime, like)
        self.processors = driver.open_gpu(problem.device).processors
        self.launch = {
            name: launch.build(program, problem.device)
            for name, program in programs(problem).items()
            if problem.group or name in ("append", "read")
        }
        self._check()

    def append(self, tokens: Tokens, keys: Tensor, values: Tensor) -> None:
        batch, heads, count, _ = keys.shape
        self._run(
            "append",
            (batch * heads * ceil_div(count, TILES["append"]), 2, 1),
            *(*tokens.keys.addresses(), *tokens.values.addresses(), heads, tokens.capacity),
            *(tokens.stop, count, keys.data_ptr(), values.data_ptr()),
        )

    def read(self, tokens: Tokens, side: CacheBuffer) -> Tensor:
        out = self.room_for(tokens, side)
        batch, heads, count, _ = out.shape
        if count:
            self._run(
                "read",
                (batch * heads * ceil_div(count, TILES["read"]), 1, 1),
                *(*side.addresses(), heads, tokens.capacity, tokens.start, count, out.data_ptr()),
            )
        return out

    def attend(self, tokens: Tokens, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        (batch, queries, _, size), count, tile = query.shape, tokens.length, TILES["attend"]
        heads = queries // self.problem.group
        wanted = PROGRAMS_PER_PROCESSOR * self.processors // (batch * heads)
        span = ceil_div(count, min(max(wanted, 1), TILES["merge"]) * tile) * tile
        splits, masks = ceil_div(count, span), (0,) * 5
        if mask is not None:
            given = mask.data_ptr(), count
            kinds = (*given, 0, 0) if self.runtime.dtype(mask) == "bool" else (0, 0, *given)
            masks = *kinds, count * (mask.shape[0] > 1)
        parts = self.runtime.empty(query, (batch * queries, splits, size + 2), "float32")
        out = self.runtime.empty(query, (batch, 1, queries, size))
        *values, table = tokens.values.addresses()
        self._run(
            "attend",
            (batch * heads, splits, 1),
            *(*tokens.keys.addresses(), *values, heads, tokens.capacity, tokens.start, count, span),
            *(query.data_ptr(), scale, *masks, parts.data_ptr()),
        )
        grid = batch * queries, 1, 1
        self._run("merge", grid, parts.data_ptr(), table, heads, splits, out.data_ptr())
        return out

    def _run(self, name: str, grid: launch.Grid, *arguments: float) -> None:
        self.launch[name](grid, self.runtime.stream(self.problem.device), *arguments)

    def _check(self) -> None:
        """Each kernel against the plain one, which runs on the host."""
        runtime, problem, codec = self.runtime, self.problem, self.problem.codecs[0]
        rng, heads, count, size = np.random.default_rng(0), 2, TILES["attend"] + 6, codec.size
        plain = CacheKernel(problem, runtime, self.like.cpu())

        def placed(array: np.ndarray, dtype: str | None = problem.dtype) -> Tensor:
            return runtime.tensor(array, self.like, dtype)

        def compare(what: str, found: Tensor, expected: Tensor) -> None:
            a, b = (np.array(runtime.array(each.cpu()), np.float32) for each in (found, expected))
            if not np.linalg.norm(a - b) <= 0.02 * np.linalg.norm(b):
                raise KernelFailure(f"its {what} differ from the reference")

        def on_host(side: CacheBuffer) -> CacheBuffer:
            return CacheBuffer(codec, *(each if each is None else each.cpu() for each in side[1:]))

        new = rng.standard_normal((2, 2, heads, count, size), np.float32)
        steps = rng.uniform(3, 4, (2, heads * size)) / codec.number.max
        tables = tuple(
            dynamic_table(floats[0]) if codec.fields else static_table(s, s * 0 + 1, heads, size)
            for floats, s in zip(new, steps, strict=True)
        )
        keys, values = placed(new[0]), placed(new[1])
        ours = Tokens.empty(self, tables, keys).extended(keys, values).last(count - 3)
        theirs = Tokens.empty(plain, tables, keys.cpu()).extended(keys.cpu(), values.cpu())
        theirs = theirs.last(ours.length)
        copied = ours._replace(keys=on_host(ours.keys), values=on_host(ours.values))
        compare("keys", self.read(ours, ours.keys), plain.read(theirs, theirs.keys))
        compare("values", self.read(ours, ours.values), plain.read(theirs, theirs.values))
        if problem.group:
            query = placed(rng.standard_normal((2, heads * problem.group, 1, size), np.float32))
            bias = rng.standard_normal((2, 1, 1, ours.length), np.float32)
            for mask in (None, placed(bias > 0, None), placed(bias)):
                expected = plain.attend(
                    copied, query.cpu(), mask if mask is None else mask.cpu(), 0.1
                )
                compare("attention outputs", self.attend(ours, query, mask, 0.1), expected)
