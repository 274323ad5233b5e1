"""How one operand is quantized, under Transformer Engine's names."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, ValidationError, model_validator

from qregistry.base.errors import QuantizationError
from qregistry.base.options import Lower, Options, describe_error
from qregistry.numerics.scheme import MXFP4, NVFP4, Grid


class Params(Options):
    """Frozen options that a user writes, in a file or as keyword arguments."""

    model_config = ConfigDict(frozen=True)

    def __init__(self, /, **values: object) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise QuantizationError("; ".join(map(describe_error, error.errors()[:3]))) from None
        self.refuse_unknown()


class Quantizer(Params):
    """How one operand becomes E2M1 codes.

    Attributes:
        rowwise, columnwise: Which copies `quantize` makes. Training needs both.
        quant_tile_shape: The values that share a scale: 1x16 or 16x16, or 1x32 for MXFP4.
        with_rht: The columnwise copy is taken after a random Hadamard transform of size 16.
        with_random_sign_mask: Whether that transform flips signs first.
        pow_2_scales: MXFP4: power-of-two scales, and no scale over the whole tensor.
        pow_2_second_scale: NVFP4's scale over the whole tensor is rounded up to a power of two.
            Saved layers can then share it exactly, as engines that fuse q, k and v require.
        stochastic_rounding: Round to either neighbour, so that the mean is the value itself.
        eps: Accepted for Transformer Engine's sake, where it has no effect either.
    """

    dtype: Annotated[Literal["e2m1"], Lower] = "e2m1"
    rowwise: bool = True
    columnwise: bool = True
    quant_tile_shape: tuple[int, int] = (1, 16)
    with_rht: bool = False
    with_random_sign_mask: bool = True
    pow_2_scales: bool = False
    pow_2_second_scale: bool = False
    stochastic_rounding: bool = False
    eps: float = 0.0

    @model_validator(mode="after")
    def _tile_is_known(self) -> Self:
        if self.quant_tile_shape not in ([(1, 32)] if self.pow_2_scales else [(1, 16), (16, 16)]):
            raise ValueError(
                f"quant_tile_shape is {list(self.quant_tile_shape)}; use [1, 16] or [16, 16], or "
                "[1, 32] together with pow_2_scales"
            )
        return self

    @property
    def grid(self) -> Grid:
        return MXFP4 if self.pow_2_scales else replace(NVFP4, group=self.quant_tile_shape)

    def __str__(self) -> str:
        words = ["MXFP4" if self.pow_2_scales else "NVFP4", "{}x{}".format(*self.quant_tile_shape)]
        flags = {"RHT": self.with_rht, "stochastic": self.stochastic_rounding}
        return " ".join(words + [word for word, is_set in flags.items() if is_set])
