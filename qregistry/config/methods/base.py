"""What FastDeploy's methods share."""

from typing import Annotated, Self

from pydantic import model_validator

from qregistry.base.options import Lower
from qregistry.config.base import QuantConfig
from qregistry.formats.base import WeightFormat
from qregistry.formats.fastdeploy import Conventions, PaddleCCQ, PaddleFP8, PaddleWeightOnly
from qregistry.formats.fastdeploy_w4 import PaddleW4
from qregistry.formats.fp8 import BlockFP8
from qregistry.formats.modelopt import ModelOpt
from qregistry.formats.mxfp4 import GptOssMXFP4
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Algorithm, Scheme

USUAL_GROUPS = (128, 64, 32)


class FastDeployConfig(QuantConfig, Conventions):
    """Quantizes float weights, and reads stored ones in either framework's layout."""

    algorithm: Annotated[Algorithm, Lower] = "search"
    is_permuted: bool = True

    @model_validator(mode="after")
    def _unpermuted_is_plain(self) -> Self:
        if not self.is_permuted:
            self.expert_layout = self.expert_layout or "plain"
        return self

    def formats(self) -> tuple[WeightFormat, ...]:
        paddle = PaddleWeightOnly(self.arch), PaddleCCQ(), PaddleFP8(), PaddleW4(self)
        return *paddle, GptOssMXFP4(), BlockFP8(), ModelOpt()


def with_dividing_group(scheme: Scheme, layer: Layer) -> Scheme:
    """In the largest usual group that divides the layer's input, if any does."""
    inputs = layer.shape[1] if layer.shape else 0
    size = next((size for size in USUAL_GROUPS if inputs % size == 0), USUAL_GROUPS[0])
    return scheme.with_weight(group=(1, size))
