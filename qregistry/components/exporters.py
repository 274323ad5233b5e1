"""What a bundle needs from the framework whose models it is exported from, and runs in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qregistry.base.arrays import Module
from qregistry.base.errors import require
from qregistry.base.registry import Registry

if TYPE_CHECKING:
    from .bundle import Arrays, Bundle, Graph


@dataclass(frozen=True)
class Exporter:
    """Registered under its backend's name, in the entry-point group qregistry.exporters.

    Attributes:
        open_model: The float model in a folder or from a factory, on a device, and its samples.
        samples_for: Up to so many samples, from those or from a file, and a name for them.
        export: Quantize a model and write its bundle.
        attach: Make a model call a bundle in place of the submodules that were exported.
        run_sample: A model's result with a bundle attached, for the sample that export recorded.
        open_engine: What runs one graph's TensorRT engine.
    """

    open_model: Callable[[str, str | None], tuple[Module, Iterable | None]]
    samples_for: Callable[[Module, Iterable | None, str | None, int], tuple[list, str]]
    export: Callable[..., "Bundle"]
    attach: Callable[[Module, "Bundle"], Module]
    run_sample: Callable[[Module, "Bundle", "Arrays"], "Arrays"]
    open_engine: Callable[[Path, "Graph"], Callable[["Arrays"], "Arrays"]]


EXPORTERS: Registry[Exporter] = Registry("exporter", "qregistry.exporters", Exporter)


def get_exporter(backend: str = "torch") -> Exporter:
    for package in (backend, "onnx", "onnxscript"):
        require(package, f"{backend},onnx")
    return EXPORTERS.get(backend)
