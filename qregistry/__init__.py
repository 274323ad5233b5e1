"""One name or one config.json in, a fast and correct quantized model out."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import formats
from .api.generation import generate
from .api.loading import load, load_weights, read_weight
from .api.merging import merge_adapters
from .api.quantizing import quantize
from .api.serving import PendingWeight, WeightStream
from .api.updating import update_weights
from .api.weights import PackedWeight, WeightReader, multiply, pack_weight, quantize_weight
from .base.errors import QuantizationError, QuantizationWarning
from .base.performance import PerformanceWarning
from .config.base import METHODS, QuantConfig
from .config.blocks import parse_quantization
from .config.fastdeploy import add_argument, get_quantization_config, parse_quant_config
from .config.resolution import resolve
from .layers.linear import LinearMethod
from .naming.names import Layer
from .numerics.scheme import Grid, Scheme
from .numerics.weight import QuantizedWeight, concatenate
from .writing import save

if TYPE_CHECKING:
    from . import components, parallel, steps, testing, training
    from .api.evaluation import evaluate
    from .calibration import Calibration

register = METHODS.register
QuantConfigBase = QuantConfig  # FastDeploy's name

__all__ = [
    "Calibration",
    "Grid",
    "Layer",
    "LinearMethod",
    "PackedWeight",
    "PendingWeight",
    "PerformanceWarning",
    "QuantConfig",
    "QuantConfigBase",
    "QuantizationError",
    "QuantizationWarning",
    "QuantizedWeight",
    "Scheme",
    "WeightReader",
    "WeightStream",
    "add_argument",
    "components",
    "concatenate",
    "evaluate",
    "formats",
    "generate",
    "get_quantization_config",
    "load",
    "load_weights",
    "merge_adapters",
    "multiply",
    "pack_weight",
    "parallel",
    "parse_quant_config",
    "parse_quantization",
    "quantize",
    "quantize_weight",
    "read_weight",
    "register",
    "resolve",
    "save",
    "steps",
    "testing",
    "training",
    "update_weights",
]


def __getattr__(name: str) -> object:
    """What `explain` never needs is imported on first use."""
    match name:
        case "QUANTIZATION_METHODS":  # plugins may register at any time
            return METHODS.names()
        case "Calibration":
            from .calibration import Calibration

            return Calibration
        case "evaluate":
            from .api.evaluation import evaluate

            return evaluate
        case "components" | "parallel" | "steps" | "testing" | "training":
            return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
