"""The blocks of GPTQ and AWQ checkpoints, and of auto-round's exports in those packings."""

import glob
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from qregistry.base.options import GroupSize, Lower, Options, spelled
from qregistry.base.registry import fold
from qregistry.config.base import QuantConfig
from qregistry.formats.base import WeightFormat
from qregistry.formats.gptq import AWQ, GPTQ
from qregistry.naming.names import Layer
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import Grid, Scheme


class Override(Options):
    """What a block may change for some layers. 16 bits or more means float."""

    bits: Literal[2, 3, 4, 8, 16, 32] | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None
    desc_act: bool | None = None


class _WordsConfig(QuantConfig):
    bits: Literal[2, 3, 4, 8] | None = spelled(None, "bits", "w_bit")
    group_size: GroupSize = spelled(128, "group_size", "q_group_size")
    sym: bool = True
    desc_act: bool = False
    lm_head: bool = False
    dynamic: dict[str, Override] = {}
    extra_config: dict[str, Override] = {}
    packing_format: Annotated[str | None, Lower] = None
    data_type: Annotated[Literal["int"], Lower] = "int"
    act_bits: Literal[16, 32] = 16

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.bits is None:
            raise ValueError(
                "this stored format needs its bits. To quantize a float model, use wint4"
            )
        packing = self.packing_format or "gptq"
        if packing != "auto_round" and "gptq" not in packing and "awq" not in packing:
            raise ValueError(f"the packing_format {packing!r:.60} is not supported")
        return self

    def scheme(self, layer: Layer) -> Scheme | None:
        return self._overridden(self._overrides.get(layer.name, Override()))

    def default_scheme(self, stored: bool) -> Scheme | None:
        return self._overridden(Override())

    def _overridden(self, own: Override) -> Scheme | None:
        bits = own.bits or self.bits or 0
        if bits > 8:
            return None
        symmetric = self._symmetric if own.sym is None else own.sym
        group = (1, own.group_size or self.group_size)
        grid = Grid(f"int{bits}", group, "float16", zero_point=not symmetric)
        return Scheme(grid, permuted=self.desc_act if own.desc_act is None else own.desc_act)

    def covers(self, layer: Layer) -> bool:
        return super().covers(layer) or (self.lm_head and layer.kind == "head")

    @property
    def _symmetric(self) -> bool:
        return self.sym

    @cached_property
    def _overrides(self) -> Rules[Override]:
        table = {
            ("re:" if "\\" in k or ".*" in k else "") + k: v for k, v in self.extra_config.items()
        }
        for pattern, change in self.dynamic.items():
            excluded = pattern.startswith("-:")
            expression = pattern[2:] if excluded else pattern.removeprefix("+:")
            table.setdefault(f"re:{expression}", Override(bits=16) if excluded else change)
        return Rules(table)


class GPTQConfig(_WordsConfig):
    """Stored GPTQ checkpoints, versions 1 and 2, with or without activation order."""

    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"] | None, Lower] = spelled(
        None, "checkpoint_format", "format"
    )
    pack_dtype: Annotated[Literal["int32"], Lower] = "int32"
    is_marlin_format: Literal[False] = False
    meta: Any = None

    def formats(self) -> tuple[WeightFormat, ...]:
        # auto-round's own packing is GPTQ's, without the offset on zero points.
        own = fold(self.quant_method or "") == "auto_round"
        own = own and "auto_gptq" not in (self.packing_format or "auto_gptq")
        return (GPTQ(2 if own or self.checkpoint_format == "gptq_v2" else 1),)


class AWQConfig(_WordsConfig):
    """Stored AWQ checkpoints in the GEMM packing."""

    bits: Literal[4] | None = spelled(None, "bits", "w_bit")
    version: Annotated[Literal["gemm"], Lower] = spelled("gemm", "version", "format")
    zero_point: bool = True

    def skip_patterns(self) -> list[str]:
        if self.quantization:
            return self.skip
        return [f"*{glob.escape(part)}*" for part in self.skip]  # AWQ matches substrings

    def formats(self) -> tuple[WeightFormat, ...]:
        return (AWQ(),)

    @property
    def _symmetric(self) -> bool:
        return False  # zero points are always stored, and are the final word
