"""One name or one config.json in, a fast and correct quantized model out."""

import pkgutil
from typing import Any

from .api import load, load_weights, quantize, read_weight
from .blocks import parse_quantization
from .config import METHODS, QuantConfig
from .errors import QuantizationError, QuantizationWarning
from .fastdeploy import add_argument, get_quantization_config, parse_quant_config
from .generation import generate
from .linear import LinearMethod
from .names import Layer
from .resolution import resolve
from .scheme import Grid, Scheme
from .updating import update_weights
from .weight import QuantizedWeight

register = METHODS.register
QuantConfigBase = QuantConfig  # FastDeploy's name

__all__ = [
    "Grid",
    "Layer",
    "LinearMethod",
    "QuantConfig",
    "QuantConfigBase",
    "QuantizationError",
    "QuantizationWarning",
    "QuantizedWeight",
    "Scheme",
    "add_argument",
    "generate",
    "get_quantization_config",
    "load",
    "load_weights",
    "parse_quant_config",
    "parse_quantization",
    "quantize",
    "read_weight",
    "register",
    "resolve",
    "update_weights",
]

_ON_DEMAND = {"save": "writing", "evaluate": "evaluation", "Calibration": "calibration"}


def __getattr__(name: str) -> Any:
    if name == "QUANTIZATION_METHODS":  # plugins may register at any time
        return METHODS.names()
    if name in _ON_DEMAND:
        return pkgutil.resolve_name(f"{__name__}.{_ON_DEMAND[name]}:{name}")
    if name in ("components", "parallel", "steps", "testing", "training"):
        return pkgutil.resolve_name(f"{__name__}.{name}:")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
