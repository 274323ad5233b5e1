"""The host side of the cache's CPU kernels."""

from typing import Any

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import host, pool
from qregistry.kernels.cpu.memory import E4M3, INT8, TYPES
from qregistry.kernels.runtime import Runtime

from . import numba_kernels
from .numba_kernels import BOOLEAN, NO_MASK
from .reference import CacheKernel, CacheSpec
from .store import CacheBuffer, Tokens


class CpuCacheKernel(CacheKernel):
    attends = True
    needs = "a processor with F16C"

    @staticmethod
    def accepts(problem: CacheSpec) -> bool:
        return "-f16c" not in host.features()

    def __init__(self, problem: CacheSpec, runtime: Runtime, like: Tensor) -> None:
        super().__init__(problem, runtime, like)
        codec, self.guard = problem.codecs[0], pool.pool_guard()
        number, io = codec.number, TYPES.index(problem.dtype)
        kind = E4M3 if number.is_float else INT8
        self.form = number.bits, kind, codec.fields, int(codec.lowest), int(number.max), io

    def append(self, tokens: Tokens, keys: Tensor, values: Tensor) -> None:
        batch, _, count, _ = keys.shape
        for side, new in ((tokens.keys, keys), (tokens.values, values)):
            numba_kernels.append(
                self.form, _buffer(side), batch, tokens.stop, count, new.data_ptr()
            )

    def read(self, tokens: Tokens, side: CacheBuffer) -> Tensor:
        out = self.room_for(tokens, side)
        self._run(
            numba_kernels.read,
            _buffer(side),
            out.shape[0],
            tokens.start,
            tokens.length,
            out.data_ptr(),
        )
        return out

    def attend(self, tokens: Tokens, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        batch, heads, _, _ = query.shape
        out = self.runtime.empty(query, (batch, 1, heads, tokens.values.codec.size))
        masking = NO_MASK, 0, 0
        if mask is not None:
            kind = BOOLEAN if self.runtime.dtype(mask) == "bool" else self.form[5]
            masking = kind, mask.data_ptr(), tokens.length * (mask.shape[0] > 1)
        self._run(
            numba_kernels.attend,
            *(_buffer(tokens.keys), _buffer(tokens.values), batch, tokens.start, tokens.length),
            *(query.data_ptr(), self.problem.group, masking, float(scale), out.data_ptr()),
        )
        return out

    def _run(self, function: Any, *arguments: Any) -> None:
        pool.use_threads(self.runtime.threads())
        with self.guard:
            function(self.form, *arguments)


def _buffer(side: CacheBuffer) -> tuple[int, ...]:
    return *side.addresses(), side.codec.size, *side.codes.shape[1:3]
