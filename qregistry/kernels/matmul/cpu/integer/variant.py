"""What the generated code depends on, and the geometry that its parts agree on."""

from typing import NamedTuple

from qregistry.layout import STRIP

INT16_MAX = 2**15 - 1


class Staging(NamedTuple):
    """The form of a quantized input row.

    It is a record for each `step` columns: their codes, then for each `span` of them a float32
    scale and an int32 correction. The instructions take one unsigned operand, so weights are
    multiplied with `offset` added, and each sum starts from the correction, which undoes that.

    Attributes:
        step: Columns that share a weight's scale, up to a strip.
        span: Columns that are summed as integers before any scale applies.
        wide: Codes are int16, with the middle two of every four exchanged.
    """

    step: int
    span: int
    offset: int
    wide: bool

    @property
    def code_size(self) -> int:
        return 2 if self.wide else 1

    @property
    def record_size(self) -> int:
        return self.scale_at(self.step // self.span)

    @property
    def strip_size(self) -> int:
        return STRIP // self.step * self.record_size

    def scale_at(self, span: int) -> int:
        """Where in a record a span's scale lies."""
        return self.step * self.code_size + 8 * span

    def correction_at(self, span: int) -> int:
        return self.scale_at(span) + 4


class IntegerVariant(NamedTuple):
    """A kind of product.

    Attributes:
        planes: The layout's bit planes, or none for bytes.
        shared_scales: A tile's rows have the same scales and zero points.
        row_scales: A weight's row has one scale.
        token_scales: An input's row has one.
        late_zeros: Zero points apply to the sums and not to the weights, as suits few rows.
    """

    staging: Staging
    planes: tuple[int, ...]
    scale: str
    zero_point: bool
    shared_scales: bool
    row_scales: bool
    token_scales: bool
    vnni: bool
    late_zeros: bool = False

    @property
    def bits(self) -> int:
        return sum(self.planes) or 8

    @property
    def stored_offset(self) -> int:
        return 1 << self.bits - 1 if self.planes else 0

    @property
    def offset(self) -> int:
        """Half the range of the weights, as they are multiplied."""
        return self.stored_offset if self.late_zeros else self.staging.offset

    @property
    def integer_totals(self) -> bool:
        """Whether no scale applies until a whole row is summed."""
        return self.row_scales and self.token_scales


def safe_products(offset: int) -> int:
    """How many pairs of products of a weight and an int8 input always fit in an int16."""
    return INT16_MAX // (2 * (2 * offset - 1) * 128)
