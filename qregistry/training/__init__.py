"""Training in 4-bit floats: NVFP4 and MXFP4 recipes for linear layers, on torch and Paddle."""

from qregistry.kernels.training.codec import PackedOperand, quantize
from qregistry.kernels.training.params import Quantizer

from .layers import prepare, trainable_layers
from .recipes import (
    MMParams,
    QLinearParams,
    QuantizeRecipe,
    get_experimental_quantizers,
    get_qlinear_params_from_predefined,
    get_qlinear_params_from_qat_params,
    read_recipe,
    set_qlinear_params,
)

__all__ = [
    "MMParams",
    "PackedOperand",
    "QLinearParams",
    "QuantizeRecipe",
    "Quantizer",
    "get_experimental_quantizers",
    "get_qlinear_params_from_predefined",
    "get_qlinear_params_from_qat_params",
    "prepare",
    "quantize",
    "read_recipe",
    "set_qlinear_params",
    "trainable_layers",
]
