"""A torch model to a bundle of ONNX graphs, and back to a model that runs them."""

from qregistry.components.exporters import Exporter

from .exporter import export
from .runtime import Engine, attach, run_sample
from .sources import open_model, samples_for

__all__ = ["export"]

EXPORTER = Exporter(open_model, samples_for, export, attach, run_sample, Engine)
