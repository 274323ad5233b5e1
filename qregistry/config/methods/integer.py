"""Integer weights with 8-bit inputs, which are scaled as compressed-tensors defines them."""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from qregistry.base.options import GroupSize, HadamardBlock, Lower
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import ROW, TENSOR, Grid, Scheme

from .base import USUAL_GROUPS, FastDeployConfig, with_dividing_group


class W8A8Config(FastDeployConfig):
    """int8 weights per channel, int8 inputs per token."""

    activation_scheme: Annotated[Literal["dynamic", "static"], Lower] = "dynamic"
    use_gemm_dequant: bool = False  # FastDeploy's choice between two equivalent kernels

    def default_scheme(self, stored: bool) -> Scheme:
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

    def default_scheme(self, stored: bool) -> Scheme:
        group = ROW if stored else (1, self.group_size or USUAL_GROUPS[0])
        weight = Grid("int4", group, "model", zero_point=not self.symmetric)
        return Scheme(weight, Grid(self.input_element, fit="range"), algorithm=self.algorithm)

    def scheme(self, layer: Layer) -> Scheme:
        scheme = self.default_scheme(bool(layer.stored))
        if not layer.stored and self.group_size is None:
            scheme = with_dividing_group(scheme, layer)
        if not (layer.is_expert and layer.leaf == "down_proj"):
            return scheme
        block = self.hadamard_block_size
        if block and layer.shape and not layer.stored:
            block = math.gcd(block, layer.shape[1])
        return replace(scheme, hadamard=block)


class W4AFP8Config(W4A8Config):
    """4-bit experts with FP8 inputs. The bare name gives dense layers `block_wise_fp8`."""

    input_element = "e4m3"
