"""The host side of the cache's CPU kernels."""

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import host, pool
from qregistry.kernels.cpu.attention import RawBuffer
from qregistry.kernels.cpu.attention_tiles import tiles
from qregistry.kernels.cpu.memory import E4M3, INT8, TYPES
from qregistry.kernels.dispatch import KernelFailure
from qregistry.kernels.runtime import Runtime

from . import numba_kernels
from .codec import CacheCodec
from .numba_kernels import BOOLEAN, NO_MASK
from .reference import CacheKernel, CacheSpec
from .store import CacheBuffer, Tokens


def coding_of(codec: CacheCodec) -> tuple[int, int, int]:
    """The last three fields of a `RawBuffer`."""
    return E4M3 if codec.number.is_float else INT8, int(codec.number.bits == 4), codec.fields


class CpuCacheKernel(CacheKernel):
    attends = True

    def __init__(self, spec: CacheSpec, runtime: Runtime, like: Tensor) -> None:
        if "-f16c" in host.features():
            raise KernelFailure("it needs a processor with F16C")
        super().__init__(spec, runtime, like)
        codec = spec.codecs[0]
        self.guard = pool.pool_guard()
        self.kind = TYPES.index(spec.dtype)
        self.limits = int(codec.lowest), int(codec.number.max)
        self.coding = coding_of(codec)

    def append(self, tokens: Tokens, keys: Tensor, values: Tensor) -> None:
        for buffer, new in ((tokens.keys, keys), (tokens.values, values)):
            floats = new.data_ptr(), tuple(new.shape), self.kind
            numba_kernels.append(*self._raw(buffer), self.limits, tokens.stop, *floats)

    def read(self, tokens: Tokens, buffer: CacheBuffer) -> Tensor:
        out = self.room_for(tokens, buffer)
        floats = out.data_ptr(), tuple(out.shape), self.kind
        pool.use_threads(self.runtime.threads())
        with self.guard:
            numba_kernels.read(*self._raw(buffer), tokens.start, *floats)
        return out

    def attend(self, tokens: Tokens, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        batch, heads, _, _ = query.shape
        out = self.runtime.empty(query, (batch, 1, heads, tokens.values.codec.size))
        masking = NO_MASK, 0, 0
        if mask is not None:
            kind = BOOLEAN if self.runtime.dtype(mask) == "bool" else self.kind
            masking = kind, mask.data_ptr(), tokens.length if mask.shape[0] > 1 else 0
        cached = *self._raw(tokens.keys), *self._raw(tokens.values), tokens.start, tokens.length
        queries = query.data_ptr(), (batch, heads // self.spec.group, self.spec.group), self.kind
        pool.use_threads(self.runtime.threads())
        with self.guard:
            numba_kernels.attend(tiles(), *cached, *queries, masking, float(scale), out.data_ptr())
        return out

    def _raw(self, buffer: CacheBuffer) -> tuple[RawBuffer, int]:
        codes, fields, table = buffer.addresses()
        capacity = buffer.codes.shape[2]
        return RawBuffer(codes, fields, capacity, buffer.codec.size, *self.coding), table
