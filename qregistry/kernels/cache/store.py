"""One layer's packed keys and values, in a framework's own tensors."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qregistry.base.arrays import Tensor, ceil_div

from .codec import CacheCodec

if TYPE_CHECKING:
    from .reference import CacheKernel

PAGE = 16  # capacities are multiples of this many tokens


class CacheBuffer(NamedTuple):
    """Keys or values: `codes` [batch, heads, capacity, width] and `fields`, as a codec has them."""

    codec: CacheCodec
    codes: Tensor
    fields: Tensor | None
    table: Tensor

    def addresses(self) -> tuple[int, int, int]:
        fields = 0 if self.fields is None else self.fields.data_ptr()
        return self.codes.data_ptr(), fields, self.table.data_ptr()

    def cpu(self) -> "CacheBuffer":
        fields = None if self.fields is None else self.fields.cpu()
        return CacheBuffer(self.codec, self.codes.cpu(), fields, self.table.cpu())


class Tokens(NamedTuple):
    """The tokens from `start` to `stop` of two buffers. Appending writes only beyond `stop`."""

    kernel: "CacheKernel"
    keys: CacheBuffer
    values: CacheBuffer
    start: int = 0
    stop: int = 0

    @classmethod
    def empty(cls, kernel: "CacheKernel", tables: tuple[np.ndarray, ...], like: Tensor) -> "Tokens":
        """With the batch size and the device of `like`."""
        keys, values = (
            _allocate(kernel, codec, kernel.runtime.tensor(table, like), like.shape[0], PAGE)
            for codec, table in zip(kernel.spec.codecs, tables, strict=True)
        )
        return cls(kernel, keys, values)

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def capacity(self) -> int:
        return self.keys.codes.shape[2]

    @property
    def nbytes(self) -> int:
        """Of the buffers, spare room included."""
        batch, heads, capacity, _ = self.keys.codes.shape
        each = sum(codec.width + 2 * codec.fields for codec in self.kernel.spec.codecs)
        return batch * heads * capacity * each

    def extended(self, keys: Tensor, values: Tensor) -> "Tokens":
        """With new tokens [batch, heads, tokens, size] at the end."""
        count = keys.shape[2]
        roomy = self if self.stop + count <= self.capacity else self._moved(count)
        if count:
            self.kernel.append(roomy, keys.contiguous(), values.contiguous())
        return roomy._between(roomy.start, roomy.stop + count)

    def last(self, count: int) -> "Tokens":
        return self._between(max(self.start, self.stop - count), self.stop)

    def without_last(self, count: int) -> "Tokens":
        return self._between(self.start, max(self.start, self.stop - count))

    def trimmed(self) -> "Tokens":
        """Let go of buffers that are much too large, as after a long prompt in a short window."""
        return self._moved(0) if self.capacity > _room(_room(self.length)) else self

    def rows(self, index: Tensor | list[int]) -> "Tokens":
        """These rows of the batch."""

        def pick(buffer: CacheBuffer) -> CacheBuffer:
            fields = None if buffer.fields is None else buffer.fields[index].contiguous()
            return buffer._replace(codes=buffer.codes[index].contiguous(), fields=fields)

        return self._replace(keys=pick(self.keys), values=pick(self.values))

    def _between(self, start: int, stop: int) -> "Tokens":
        return Tokens(self.kernel, self.keys, self.values, start, stop)

    def _moved(self, extra: int) -> "Tokens":
        array, capacity = self.kernel.runtime.array, _room(self.length + extra)

        def move(old: CacheBuffer) -> CacheBuffer:
            new = _allocate(self.kernel, old.codec, old.table, old.codes.shape[0], capacity)
            for source, copy in ((old.codes, new.codes), (old.fields, new.fields)):
                if source is not None and copy is not None:
                    array(copy)[:, :, : self.length] = array(source)[:, :, self.start : self.stop]
            return new

        return Tokens(self.kernel, move(self.keys), move(self.values), 0, self.length)


def _room(tokens: int) -> int:
    """Growth by a 32nd wastes little, and still copies a token only 33 times on average."""
    return ceil_div(tokens + tokens // 32 + 1, PAGE) * PAGE


def _allocate(
    kernel: "CacheKernel", codec: CacheCodec, table: Tensor, batch: int, capacity: int
) -> CacheBuffer:
    empty, shape = kernel.runtime.empty, (batch, table.shape[0], capacity)
    fields = empty(table, (*shape, codec.fields), "int16") if codec.fields else None
    return CacheBuffer(codec, empty(table, (*shape, codec.width), "uint8"), fields, table)
