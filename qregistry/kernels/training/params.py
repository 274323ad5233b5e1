"""What a recipe says about a linear layer, under Transformer Engine's names."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, ValidationError, field_validator, model_validator

from qregistry.base.errors import QuantizationError, error_context
from qregistry.base.options import Integer, Lower, Options, describe_error
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import MXFP4, NVFP4, Grid

# torch.bfloat16 and paddle.bfloat16 print as their name behind a prefix.
FloatName = Annotated[
    Literal["float32", "float16", "bfloat16"], BeforeValidator(lambda t: str(t).rpartition(".")[2])
]


class Params(Options):
    """Frozen options that a user writes, in a file or as keyword arguments."""

    model_config = ConfigDict(frozen=True)

    def __init__(self, /, **values: Any) -> None:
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
        return " ".join(words + ["RHT"] * self.with_rht + ["stochastic"] * self.stochastic_rounding)


class MMParams(Params):
    """One product's options. Sums are float32, whatever `use_split_accumulator` says."""

    out_dtype: FloatName | None = None
    use_split_accumulator: bool = True


class QLinearParams(Params):
    """A recipe. An operand without a quantizer stays float.

    Attributes:
        x_quantizer, w_quantizer, g_quantizer: For the input, the weight and the output's gradient.
        mm_fprop, mm_dgrad, mm_wgrad: For the output, the input's and the weight's gradient.
        rules: Patterns of layer names, each with `skip` or another recipe. The first match wins.
        layers: The same by block number, where no rule matches. -1 is the last block.
    """

    x_quantizer: Quantizer | None = None
    w_quantizer: Quantizer | None = None
    g_quantizer: Quantizer | None = None
    mm_fprop: MMParams | None = None
    mm_dgrad: MMParams | None = None
    mm_wgrad: MMParams | None = None
    rules: dict[str, Any] = {}
    layers: dict[Integer, Any] = {}

    @field_validator("rules", "layers")
    @classmethod
    def _read_overrides(cls, overrides: dict) -> dict:
        from qregistry.training.recipes import (
            read_override,  # overrides name recipes, and recipes build params
        )

        found = {}
        for key, spec in overrides.items():
            with error_context(repr(key)):
                found[key] = read_override(spec)
        return found

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        x, w, g = self.quantizers
        x_signs, g_signs = (q.with_random_sign_mask if q and q.with_rht else None for q in (x, g))
        if x_signs != g_signs:
            raise ValueError(
                "x_quantizer and g_quantizer disagree on the Hadamard transform, so it would not "
                "cancel in the weight gradient; give both the same with_rht and "
                "with_random_sign_mask"
            )
        if w and w.with_rht:
            raise ValueError("w_quantizer takes no with_rht: nothing would undo the transform")
        if any(q and q.stochastic_rounding for q in (x, w)):
            raise ValueError("only g_quantizer takes stochastic_rounding: forward passes repeat")
        if any(q and not (q.rowwise and q.columnwise) for q in (x, w, g)):
            raise ValueError("training needs both copies; leave rowwise and columnwise true")
        _ = self.matcher  # a bad pattern fails now
        return self

    @property
    def quantizers(self) -> tuple[Quantizer | None, Quantizer | None, Quantizer | None]:
        return self.x_quantizer, self.w_quantizer, self.g_quantizer

    @cached_property
    def matcher(self) -> "Rules[QLinearParams | None]":
        return Rules(self.rules)

    def for_layer(
        self, number: int | None, name: str | None, count: int | None = None
    ) -> "QLinearParams | None":
        """What applies to a layer in block `number` of `count`; None if it stays float."""
        found: QLinearParams | None = self
        if name is not None and (pattern := self.matcher.match(name)):
            found = self.rules[pattern]
        elif number is not None and self.layers:
            if count is None and min(self.layers) < 0:
                raise QuantizationError("this recipe counts blocks from the end; pass layer_count")
            found = self.layers.get(number, self.layers.get(number - (count or 0), self))
        if found is not None and found is not self:
            return found.for_layer(number, name, count)
        return found if any(self.quantizers) else None

    def __str__(self) -> str:
        return ", ".join(f"{a} {q or 'float'}" for a, q in zip("xwg", self.quantizers, strict=True))
