"""Integer weights with float inputs."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ..names import Layer
from ..options import GroupSize, Lower
from ..scheme import ROW, Grid, Scheme
from .base import FastDeployConfig, group_for

Algo = Annotated[Literal["weight_only_int4", "weight_only_int8"] | None, Lower]


class WeightOnlyConfig(FastDeployConfig):
    """`wint4` or `wint8`, chosen by the option `algo`."""

    algo: Algo = None
    group_size: GroupSize | None = None
    symmetric: bool | None = None

    @model_validator(mode="after")
    def _needs_algo(self) -> Self:
        if self.algo is None:
            raise ValueError('it needs "algo": "weight_only_int8" or "weight_only_int4"')
        return self

    def scheme(self, layer: Layer) -> Scheme:
        element = str(self.algo)[-4:]
        if layer.stored:
            return Scheme(Grid(element, ROW, "model"), algorithm="rtn")
        fine = element == "int4"  # 8 bits need neither groups nor zero points
        group = group_for(layer, self.group_size or (None if fine else -1))
        zero_point = fine if self.symmetric is None else not self.symmetric
        return Scheme(
            Grid(element, group, "model", zero_point=zero_point), algorithm=self.algorithm
        )


class WINT4Config(WeightOnlyConfig):
    """4-bit weights in groups, with zero points and searched scales."""

    algo: Annotated[Literal["weight_only_int4"], Lower] = "weight_only_int4"


class WINT8Config(WeightOnlyConfig):
    """8-bit weights with one scale per channel."""

    algo: Annotated[Literal["weight_only_int8"], Lower] = "weight_only_int8"
