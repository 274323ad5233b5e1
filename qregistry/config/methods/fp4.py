"""Small floats in short groups, and NF4."""

from typing import Annotated, Literal

from qregistry.base.options import GroupSize, Upper
from qregistry.numerics.scheme import MXFP4, MXFP8, Grid, Scheme

from .base import FastDeployConfig
from .modelopt import ModelOptConfig


class ModelOptNvFp4Config(ModelOptConfig):
    """NVFP4: E2M1 weights and inputs in blocks of 16, with FP8 block scales."""

    quant_algo: Annotated[Literal["NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"], Upper] = "NVFP4"
    group_size: Literal[16] = 16


class MXFP4Config(FastDeployConfig):
    """MXFP4: E2M1 weights in blocks of 32, with power-of-two scales."""

    dequantize: bool = False

    def default_scheme(self, stored: bool) -> Scheme:
        return Scheme(MXFP4, algorithm=self.algorithm)


class MXFP8Config(FastDeployConfig):
    """MXFP8: E4M3 weights and inputs in blocks of 32, with power-of-two scales."""

    def default_scheme(self, stored: bool) -> Scheme:
        return Scheme(MXFP8, MXFP8, algorithm=self.algorithm)


class NF4Config(FastDeployConfig):
    """NF4: QLoRA's table of 16 values, in groups of 64."""

    group_size: GroupSize = 64

    def default_scheme(self, stored: bool) -> Scheme:
        return Scheme(Grid("nf4", (1, self.group_size), "model"), algorithm=self.algorithm)
