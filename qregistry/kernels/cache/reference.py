"""The cache's reference kernel, in plain arrays, and the choice of a faster one that matches it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from qregistry.base.arrays import Array, Tensor, cast, namespace
from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.dispatch import Candidate, Dispatcher, compare, missing_package
from qregistry.kernels.runtime import Device, Runtime

from .codec import CacheCodec, dynamic_table, static_table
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
    """It holds no tokens, so layers share it. Its inputs are contiguous, of the spec's dtype."""

    attends = False  # whether `attend` beats reading the tokens for the framework's own attention

    def __init__(self, spec: CacheSpec, runtime: Runtime, like: Tensor) -> None:
        """`like` is any tensor on the device. Raises `KernelFailure` if it cannot serve."""
        self.spec = spec
        self.runtime = runtime
        self.like = runtime.empty(like, (1,))

    def __reduce__(self) -> tuple:
        return kernel_for, (self.spec, self.runtime, self.like)

    def append(self, tokens: Tokens, keys: Tensor, values: Tensor) -> None:
        """Write new tokens from `tokens.stop` on."""
        array = self.runtime.array
        for buffer, new in ((tokens.keys, keys), (tokens.values, values)):
            for band in _bands(buffer, new.shape[2]):
                floats = cast(array(new)[:, :, band], "float32")
                codes, fields = buffer.codec.encode(floats, array(buffer.table))
                array(buffer.codes)[:, :, tokens.stop :][:, :, band] = codes
                if buffer.fields is not None:
                    array(buffer.fields)[:, :, tokens.stop :][:, :, band] = fields

    def read(self, tokens: Tokens, buffer: CacheBuffer) -> Tensor:
        """Keys or values as floats [batch, heads, tokens, size]."""
        out = self.room_for(tokens, buffer)
        for band in _bands(buffer, tokens.length):
            self.runtime.array(out)[:, :, band] = self._decode(tokens, buffer, band)
        return out

    def attend(self, tokens: Tokens, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        """From one query [batch, query heads, 1, size] to [batch, 1, query heads, value size].

        A mask is [batch or 1, 1, 1, tokens]: booleans that keep a token, or floats to add.
        """
        keys = self._decode(tokens, tokens.keys, slice(None))
        values = self._decode(tokens, tokens.values, slice(None))
        xp = namespace(keys)
        batch, heads, _, size = keys.shape
        queries = cast(self.runtime.array(query), "float32").reshape(batch, heads, -1, size)
        logits = queries @ xp.matrix_transpose(keys) * scale
        if mask is not None and self.runtime.dtype(mask) == "bool":
            logits = xp.where(self.runtime.array(mask), logits, -xp.inf)
        elif mask is not None:
            logits = logits + cast(self.runtime.array(mask), "float32")
        weights = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
        out = weights @ values / xp.sum(weights, axis=-1, keepdims=True)
        out = out.reshape(batch, 1, query.shape[1], -1)
        return self.runtime.tensor(out, query, self.spec.dtype)

    def room_for(self, tokens: Tokens, buffer: CacheBuffer) -> Tensor:
        shape = (*buffer.codes.shape[:2], tokens.length, buffer.codec.size)
        return self.runtime.empty(buffer.codes, shape, self.spec.dtype)

    def _decode(self, tokens: Tokens, buffer: CacheBuffer, band: slice) -> Array:
        def part(tensor: Tensor) -> Array:
            return self.runtime.array(tensor)[:, :, tokens.start : tokens.stop][:, :, band]

        fields = None if buffer.fields is None else part(buffer.fields)
        return buffer.codec.decode(part(buffer.codes), fields, self.runtime.array(buffer.table))


def _bands(buffer: CacheBuffer, count: int) -> list[slice]:
    step = max(1, BAND // (buffer.codes.shape[0] * buffer.codes.shape[1] * buffer.codec.size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


_kernels = Dispatcher[CacheKernel]("the KV cache")


def kernel_for(spec: CacheSpec, runtime: Runtime, like: Tensor) -> CacheKernel:
    """The device's fast kernel if it builds and passes its check, or else the reference."""
    arguments = spec, runtime, like
    if spec.device.type == "cpu":
        fast = Candidate("cpu", partial(_cpu, *arguments), missing_package("numba"))
    else:
        fast = Candidate("triton", partial(_cuda, *arguments), cuda_refusal(spec.device), _check)
    reference = Candidate("reference", partial(CacheKernel, *arguments))
    return _kernels.choose((spec, runtime), (fast, reference), spec.device, runtime)


def _cpu(spec: CacheSpec, runtime: Runtime, like: Tensor) -> CacheKernel:
    from .cpu import CpuCacheKernel

    return CpuCacheKernel(spec, runtime, like)


def _cuda(spec: CacheSpec, runtime: Runtime, like: Tensor) -> CacheKernel:
    from .cuda import CudaCacheKernel

    return CudaCacheKernel(spec, runtime, like)


def _check(kernel: CacheKernel) -> None:
    """Append, read and attend over more than one tile, beside the reference on the host."""
    runtime, spec = kernel.runtime, kernel.spec
    codec, rng = spec.codecs[0], np.random.default_rng(0)
    heads, count, size = 2, 70, codec.size
    reference = CacheKernel(spec, runtime, kernel.like.cpu())

    def placed(array: np.ndarray, dtype: str | None = spec.dtype) -> Tensor:
        return runtime.tensor(array, kernel.like, dtype)

    def require_near(what: str, found: Tensor, expected: Tensor) -> None:
        compare(what, runtime.to_floats(found).ravel(), runtime.to_floats(expected).ravel(), 0.02)

    new = rng.standard_normal((2, 2, heads, count, size), np.float32)
    steps = rng.uniform(3, 4, (2, heads * size)) / codec.number.max
    tables = tuple(
        dynamic_table(floats[0]) if codec.fields else static_table(step, np.ones(1), heads, size)
        for floats, step in zip(new, steps, strict=True)
    )
    keys, values = placed(new[0]), placed(new[1])
    ours = Tokens.empty(kernel, tables, keys).extended(keys, values).last(count - 3)
    theirs = Tokens.empty(reference, tables, keys.cpu()).extended(keys.cpu(), values.cpu())
    theirs = theirs.last(ours.length)
    require_near("keys", kernel.read(ours, ours.keys), reference.read(theirs, theirs.keys))
    require_near("values", kernel.read(ours, ours.values), reference.read(theirs, theirs.values))
    if spec.group:
        copied = ours._replace(keys=ours.keys.cpu(), values=ours.values.cpu())
        query = placed(rng.standard_normal((2, heads * spec.group, 1, size), np.float32))
        bias = rng.standard_normal((2, 1, 1, ours.length), np.float32)
        for mask in (None, placed(bias > 0, None), placed(bias)):
            expected = reference.attend(
                copied, query.cpu(), mask if mask is None else mask.cpu(), 0.1
            )
            require_near("attention outputs", kernel.attend(ours, query, mask, 0.1), expected)
