"""A torch model to a bundle of ONNX graphs, and back to a model that runs them."""

from .exporter import export
from .sources import open_model, samples_for

__all__ = ["export", "open_model", "samples_for"]
