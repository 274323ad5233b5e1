"""A precision for each component of a model, and the ONNX bundle that is exported under it."""

from qregistry.config.components import Policy, component_precisions
from qregistry.config.precisions import resolve_dtype, trt_boundary_precision

from .artifacts import OptimizationArtifacts, format_quantization_summary
from .bundle import Bundle
from .verification import verify

__all__ = [
    "Bundle",
    "OptimizationArtifacts",
    "Policy",
    "component_precisions",
    "format_quantization_summary",
    "resolve_dtype",
    "trt_boundary_precision",
    "verify",
]
