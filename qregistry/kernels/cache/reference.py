"""Appending, reading and attending in plain arrays: the oracle and base of the fast kernels."""

import pkgutil
from dataclasses import dataclass
from functools import partial

from qregistry.base.arrays import Array, Tensor, cast, namespace
from qregistry.kernels.dispatch import Candidate, Dispatcher, KernelFailure, missing_package
from qregistry.kernels.matmul.cuda.support import cuda_refusal
from qregistry.kernels.runtime import Device, Runtime

from .codec import CacheCodec
from .store import CacheBuffer, Tokens

BAND = 1 << 22  # values in float32 at a time


@dataclass(frozen=True)
class CacheSpec:
    """`codecs` are of keys and of values; `group` is the number of query heads per key head."""

    codecs: tuple[CacheCodec, CacheCodec]
    group: int
    device: Device
    dtype: str


class CacheKernel:
    """It holds no tokens, so layers share it. Its inputs are contiguous, of the problem's dtype."""

    attends = False  # whether `attend` beats reading the tokens for the framework's own attention
    needs = "another processor or head shape"  # what `accepts` asks for

    def __init__(self, problem: CacheSpec, runtime: Runtime, like: Tensor) -> None:
        """`like` is any tensor on the device. Raises `KernelFailure` if it cannot serve."""
        self.problem, self.runtime, self.like = problem, runtime, runtime.empty(like, (1,))

    def __reduce__(self) -> tuple:
        return kernel_for, (self.problem, self.runtime, self.like)

    @staticmethod
    def accepts(problem: CacheSpec) -> bool:
        return True

    def append(self, tokens: Tokens, keys: Tensor, values: Tensor) -> None:
        """Write new tokens from `tokens.stop` on."""
        array = self.runtime.array
        for side, new in ((tokens.keys, keys), (tokens.values, values)):
            for band in _bands(side, new.shape[2]):
                floats = cast(array(new)[:, :, band], "float32")
                codes, fields = side.codec.encode(floats, array(side.table))
                array(side.codes)[:, :, tokens.stop :][:, :, band] = codes
                if side.fields is not None:
                    array(side.fields)[:, :, tokens.stop :][:, :, band] = fields

    def read(self, tokens: Tokens, side: CacheBuffer) -> Tensor:
        """Keys or values as floats [batch, heads, tokens, size]."""
        out = self.room_for(tokens, side)
        for band in _bands(side, tokens.length):
            self.runtime.array(out)[:, :, band] = self._decode(tokens, side, band)
        return out

    def attend(self, tokens: Tokens, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """From one query [batch, query heads, 1, size] to [batch, 1, query heads, value size].

        A mask is [batch or 1, 1, 1, tokens]: booleans that keep a token, or floats to add.
        """
        keys, values = (self._decode(tokens, side, slice(None)) for side in tokens[1:3])
        xp, (batch, heads, _, size) = namespace(keys), keys.shape
        queries = cast(self.runtime.array(query), "float32").reshape(batch, heads, -1, size)
        logits = queries @ xp.matrix_transpose(keys) * scale
        if mask is not None and self.runtime.dtype(mask) == "bool":
            logits = xp.where(self.runtime.array(mask), logits, -xp.inf)
        elif mask is not None:
            logits = logits + cast(self.runtime.array(mask), "float32")
        weights = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
        out = weights @ values / xp.sum(weights, axis=-1, keepdims=True)
        out = out.reshape(batch, 1, query.shape[1], -1)
        return self.runtime.tensor(out, query, self.problem.dtype)

    def room_for(self, tokens: Tokens, side: CacheBuffer) -> Tensor:
        shape = (*side.codes.shape[:2], tokens.length, side.codec.size)
        return self.runtime.empty(side.codes, shape, self.problem.dtype)

    def _decode(self, tokens: Tokens, side: CacheBuffer, band: slice) -> Array:
        codes, fields = (
            self.runtime.array(buffer)[:, :, tokens.start : tokens.stop][:, :, band]
            if buffer is not None
            else None
            for buffer in (side.codes, side.fields)
        )
        return side.codec.decode(codes, fields, self.runtime.array(side.table))


def _bands(side: CacheBuffer, count: int) -> list[slice]:
    step = max(1, BAND // (side.codes.shape[0] * side.codes.shape[1] * side.codec.size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


_kernels = Dispatcher[CacheKernel]("the KV cache")


def kernel_for(problem: CacheSpec, runtime: Runtime, like: Tensor) -> CacheKernel:
    """The device's fast kernel if it builds and passes its check, or else the plain one."""
    name = "cpu" if problem.device.type == "cpu" else "triton"
    each = (
        Candidate(name, partial(_fast, problem, runtime, like)),
        Candidate("reference", partial(CacheKernel, problem, runtime, like)),
    )
    return _kernels.choose((problem, runtime), each, problem.device, runtime)


def _fast(problem: CacheSpec, runtime: Runtime, like: Tensor) -> CacheKernel:
    if problem.device.type == "cpu":
        name, refusal = "qregistry.kernels.cache.cpu:CpuCacheKernel", missing_package("numba")
    else:
        name, refusal = "qregistry.kernels.cache.cuda:CudaCacheKernel", cuda_refusal(problem.device)
    if refusal:
        raise KernelFailure(refusal)
    kind = pkgutil.resolve_name(name)
    if not kind.accepts(problem):
        raise KernelFailure(f"it needs {kind.needs}")
    return kind(problem, runtime, like)
