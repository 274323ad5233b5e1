"""What `target_size`, `target_bits` and `target_format` may say."""

import math
from dataclasses import dataclass
from numbers import Real

from qregistry.base.errors import QuantizationError
from qregistry.writing.choice import FLOAT, format_named
from qregistry.writing.destination import SHARD_BYTES, parse_size


@dataclass(frozen=True)
class SizeTarget:
    """The most that the weight files may hold: `size` bytes, or `bits` for each parameter."""

    size: int | None
    bits: float | None
    format: str | None = None
    shard_bytes: int = SHARD_BYTES

    @classmethod
    def of(
        cls, size: "SizeTarget | int | str | None", bits: float | None, format: str | None
    ) -> "SizeTarget | None":
        """None if no target is asked for."""
        if isinstance(size, SizeTarget):
            return size
        if size is None and bits is None:
            if format is not None:
                raise QuantizationError("target_format needs target_size or target_bits")
            return None
        if size is not None and bits is not None:
            raise QuantizationError("give a target in bytes or in bits, not both")
        if bits is not None and not (isinstance(bits, Real) and 0 < bits < math.inf):
            raise QuantizationError(f"the target bits are a number such as 4.5, not {bits!r:.40}")
        if format is not None and (format := format_named(format)) == FLOAT:
            raise QuantizationError("the format float has one size; name another, or none")
        return cls(None if size is None else parse_size(size), bits, format)

    def limit(self, parameters: int) -> int:
        """In bytes."""
        return self.size or int((self.bits or 0) * parameters / 8)
