"""One text's keys and values, at addresses that stay until the text needs more room."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu.huge_pages import prefer_huge_pages
from qregistry.kernels.runtime import Runtime

from .decoder import Attention, Decoder


@dataclass
class BlockCache:
    """
    Attributes:
        codes: Keys and values [key heads, capacity, width]: floats, or a codec's bytes.
        fields: For each, the codec's int16 [key heads, capacity, fields], if it has any.
        first: The position of the first token that is kept.
    """

    codes: list[Tensor]
    fields: list[Tensor]
    first: int

    @property
    def capacity(self) -> int:
        return self.codes[0].shape[1]

    def tensors(self) -> Iterator[Tensor]:
        yield from (*self.codes, *self.fields)


class StepCache:
    """`length` tokens, of which a block with a window may have dropped the earliest.

    `is_long` says which rotary tables its keys have, where those depend on the text's length.
    """

    def __init__(self, decoder: Decoder, runtime: Runtime, is_long: bool = False) -> None:
        self.runtime = runtime
        self.layout = decoder.cache_layout(), runtime.device(decoder.norm.weight), is_long
        self.windows = [block.attention.window for block in decoder.blocks]
        self.blocks: list[BlockCache] = []
        self.length = 0

    def can_resume(self, other: object, length: int) -> bool:
        """Whether an earlier text's cache can take this one's place, once cropped to `length`."""
        return isinstance(other, StepCache) and other.layout == self.layout and other.crop(length)

    def crop(self, length: int) -> bool:
        """Go back to at most this length, unless a window there has tokens that are gone."""
        length = min(self.length, length)
        kept = zip(self.blocks, self.windows, strict=True)
        if any(block.first > _first_visible(length, window) for block, window in kept):
            return False
        self.length = length
        return True

    def reserve(self, decoder: Decoder, stop: int) -> None:
        """Make room up to this position, a block at a time, so that no second cache is held."""
        array = self.runtime.array
        for index, block in enumerate(decoder.blocks):
            first = _first_visible(self.length, block.attention.window)
            if index == len(self.blocks):
                self.blocks.append(self._allocate(decoder, block.attention, first, stop))
            old = self.blocks[index]
            if old.first + old.capacity >= stop:
                continue
            new = self._allocate(decoder, block.attention, first, stop)
            kept = slice(first - old.first, self.length - old.first)
            for source, copy in zip(old.tensors(), new.tensors(), strict=True):
                array(copy)[:, : self.length - first] = array(source)[:, kept]
            self.blocks[index] = new
        if self.runtime.device(decoder.norm.weight).type == "cpu":
            prefer_huge_pages(tensor for block in self.blocks for tensor in block.tensors())

    def last(self, decoder: Decoder, index: int, count: int) -> Iterator[np.ndarray]:
        """A block's last keys, then values, as float32 [key heads, count, head] on the host."""
        block, packing = self.blocks[index], decoder.blocks[index].attention.packing
        stop = self.length - block.first

        def on_host(tensor: Tensor) -> np.ndarray:
            return self.runtime.array(tensor.cpu())

        for side, codes in enumerate(block.codes):
            tokens = on_host(codes)[:, stop - count : stop]
            if packing:
                fields = (
                    on_host(block.fields[side])[:, stop - count : stop] if block.fields else None
                )
                tokens = packing.codec.decode(tokens, fields, on_host(packing.tables[side]))
            yield tokens.astype(np.float32)

    def _allocate(
        self, decoder: Decoder, attention: Attention, first: int, stop: int
    ) -> BlockCache:
        def pair(width: int, dtype: str | None = None) -> list[Tensor]:
            shape = decoder.sizes.key_heads, stop - first, width
            return [self.runtime.empty(decoder.norm.weight, shape, dtype) for _ in range(2)]

        if not attention.packing:
            return BlockCache(pair(decoder.sizes.head), [], first)
        codec = attention.packing.codec
        fields = pair(codec.fields, "int16") if codec.fields else []
        return BlockCache(pair(codec.width, "uint8"), fields, first)


def _first_visible(position: int, window: int) -> int:
    return max(position - window + 1, 0) if window else 0
