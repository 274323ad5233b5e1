"""Integer weights with 8-bit inputs, which are scaled as compressed-tensors defines them."""

import math
from typing import Annotated, ClassVar, Literal

from ..names import Layer
from ..options import GroupSize, HadamardBlock, Lower
from ..scheme import ROW, TENSOR, Grid, Scheme
from .base import FastDeployConfig, group_for


class W8A8Config(FastDeployConfig):
    """int8 weights per channel, int8 inputs per token."""

    activation_scheme: Annotated[Literal["dynamic", "static"], Lower] = "dynamic"
    use_gemm_dequant: bool = False  # FastDeploy's choice between two equivalent kernels

    def scheme(self, layer: Layer) -> Scheme:
        static = self.activation_scheme == "static"
        inputs = Grid("int8", TENSOR if static else ROW, static=static, fit="range")
        return Scheme(Grid("int8", ROW, "model"), inputs, algorithm=self.algorithm)


class W4A8Config(FastDeployConfig):
    """4-bit weights in groups, int8 inputs per token; experts' down_proj is rotated."""

    input_element: ClassVar[str] = "int8"

    group_size: GroupSize | None = None
    symmetric: bool = True
    hadamard_block_size: HadamardBlock = 128
    moe_dynamic_quant: bool = False

    def scheme(self, layer: Layer) -> Scheme:
        block = self.hadamard_block_size if layer.is_expert and layer.leaf == "down_proj" else 0
        if block and layer.shape and not layer.stored:
            block = math.gcd(block, layer.shape[1])
        group = ROW if layer.stored else group_for(layer, self.group_size)
        weight = Grid("int4", group, "model", zero_point=not self.symmetric)
        inputs = Grid(self.input_element, fit="range")
        return Scheme(weight, inputs, hadamard=block, algorithm=self.algorithm)


class W4AFP8Config(W4A8Config):
    """4-bit experts with FP8 inputs. The bare name gives dense layers `block_wise_fp8`."""

    input_element = "e4m3"
