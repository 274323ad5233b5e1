"""FP8 weights and inputs."""

from typing import Annotated, Any, Literal

from qregistry.base.options import HadamardBlock, Lower, Size
from qregistry.numerics.scheme import ROW, TENSOR, Grid, Scheme

from .base import FastDeployConfig

STATIC = Grid("e4m3", TENSOR, static=True)
PER_TOKEN = Grid("e4m3", ROW)


class WFP8AFP8Config(FastDeployConfig):
    """FP8 weights per channel, FP8 inputs per token."""

    def default_scheme(self, stored: bool) -> Scheme:
        return Scheme(Grid("e4m3", ROW), PER_TOKEN, algorithm=self.algorithm)


class TensorWiseFP8Config(FastDeployConfig):
    """FP8 weights per tensor; FP8 inputs per tensor when calibrated, else per token."""

    hadamard_block_size: HadamardBlock | None = None

    def default_scheme(self, stored: bool) -> Scheme:
        block = self.hadamard_block_size or 0
        if stored:  # FastDeploy always rotates by 32; its option is for other methods
            block = 0 if self.hadamard_block_size == 0 else 32
        return Scheme(Grid("e4m3", TENSOR), STATIC, hadamard=block, algorithm=self.algorithm)


class PerTensorFP8Config(FastDeployConfig):
    """Stored FP8 with one scale per tensor (`quant_method: fp8` without blocks)."""

    activation_scheme: Annotated[Literal["dynamic", "static"], Lower] = "dynamic"
    fmt: Annotated[Literal["e4m3", "float8_e4m3fn"], Lower] = "e4m3"
    expert_dtype: Annotated[Literal["fp8"], Lower] = "fp8"
    dequantize: bool = False
    modules_to_convert: Any = None

    def default_scheme(self, stored: bool) -> Scheme:
        inputs = STATIC if self.activation_scheme == "static" else PER_TOKEN
        return Scheme(Grid("e4m3", TENSOR), inputs, algorithm=self.algorithm)


class BlockWiseFP8Config(PerTensorFP8Config):
    """FP8 weights in blocks of 128 x 128, FP8 inputs in groups of 128."""

    weight_block_size: tuple[Size, Size] = (128, 128)
    scale_fmt: Annotated[Literal["float", "ue8m0"], Lower] = "float"

    def default_scheme(self, stored: bool) -> Scheme:
        scale = "e8m0" if self.scale_fmt == "ue8m0" else "float32"
        dynamic = Grid("e4m3", (1, self.weight_block_size[1]), scale)
        inputs = STATIC if self.activation_scheme == "static" else dynamic
        return Scheme(Grid("e4m3", self.weight_block_size, scale), inputs, algorithm=self.algorithm)
