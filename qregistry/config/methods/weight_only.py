"""Integer weights with float inputs."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from qregistry.base.options import GroupSize, Lower
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import ROW, Grid, Scheme

from .base import USUAL_GROUPS, FastDeployConfig, with_dividing_group

Algo = Literal[
    "weight_only_int2",
    "weight_only_int3",
    "weight_only_int4",
    "weight_only_int5",
    "weight_only_int6",
    "weight_only_int8",
]


class WeightOnlyConfig(FastDeployConfig):
    """Integer weights of the width that the option `algo` names."""

    algo: Annotated[Algo | None, Lower] = None
    group_size: GroupSize | None = None
    symmetric: bool | None = None

    @model_validator(mode="after")
    def _needs_algo(self) -> Self:
        if self.algo is None:
            raise ValueError('it needs "algo", such as "weight_only_int8" or "weight_only_int4"')
        return self

    def default_scheme(self, stored: bool) -> Scheme:
        element = str(self.algo).removeprefix("weight_only_")
        if stored:
            return Scheme(Grid(element, ROW, "model"), algorithm="rtn")
        narrow = element != "int8"  # 8 bits need neither groups nor zero points
        size = self.group_size or (USUAL_GROUPS[0] if narrow else -1)
        zero_point = narrow if self.symmetric is None else not self.symmetric
        grid = Grid(element, (1, size), "model", zero_point=zero_point)
        return Scheme(grid, algorithm=self.algorithm)

    def scheme(self, layer: Layer) -> Scheme:
        scheme = self.default_scheme(bool(layer.stored))
        if self.group_size or scheme.weight.group == ROW:
            return scheme
        return with_dividing_group(scheme, layer)


class WINT3Config(WeightOnlyConfig):
    """3-bit weights in groups, with zero points."""

    algo: Annotated[Literal["weight_only_int3"], Lower] = "weight_only_int3"


class WINT4Config(WeightOnlyConfig):
    """4-bit weights in groups, with zero points."""

    algo: Annotated[Literal["weight_only_int4"], Lower] = "weight_only_int4"


class WINT5Config(WeightOnlyConfig):
    """5-bit weights in groups, with zero points."""

    algo: Annotated[Literal["weight_only_int5"], Lower] = "weight_only_int5"


class WINT6Config(WeightOnlyConfig):
    """6-bit weights in groups, with zero points."""

    algo: Annotated[Literal["weight_only_int6"], Lower] = "weight_only_int6"


class WINT8Config(WeightOnlyConfig):
    """8-bit weights with one scale per channel."""

    algo: Annotated[Literal["weight_only_int8"], Lower] = "weight_only_int8"
