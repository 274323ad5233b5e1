"""Comparing a bundle with the quantized torch model, whose outputs export recorded."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError, error_context
from qregistry.checkpoint.headers import read_safetensors

from .artifacts import REFERENCE
from .bundle import Arrays, Bundle
from .exporters import get_exporter

MIN_COSINE = 0.999
WHOLE = "whole model"  # no graph can have this name


class Comparison(NamedTuple):
    """How close one graph, or the whole model, comes.

    Attributes:
        cosine: With the torch model; the lowest over a graph's outputs and examples.
        repeatability: The torch model's cosine with itself, when last bits are rounded otherwise.
    """

    name: str
    cosine: float
    repeatability: float

    @property
    def result(self) -> Literal["pass", "inconclusive", "fail"]:
        if self.cosine >= MIN_COSINE:
            return "pass"
        return "inconclusive" if 1 - self.cosine <= 2 * (1 - self.repeatability) else "fail"


def verify(bundle: Bundle, model: Module | None = None) -> list[Comparison]:
    """Run each graph. Given the float model, also run that with the bundle attached to it."""
    path = bundle.folder / REFERENCE
    with error_context(path):
        stored = read_safetensors(path)

    def recorded(graph: str, index: int, direction: str) -> Arrays:
        prefix = reference_key(graph, index, direction, "")
        return {k.removeprefix(prefix): h.read() for k, h in stored.items() if k.startswith(prefix)}

    def compare(graph: str, label: str, run: Callable[[Arrays], Arrays], count: int) -> Comparison:
        cosines = []
        for index in range(count):
            if not (outputs := recorded(graph, index, "outputs")):
                raise QuantizationError(f"{path} holds no outputs of {graph}; export it again")
            cosines.append(lowest_cosine(run(recorded(graph, index, "inputs")), outputs))
        return Comparison(label, min(cosines), bundle.repeatability.get(graph, 1.0))

    found = [
        compare(name, bundle.file(name), partial(bundle.run, name), graph.examples)
        for name, graph in bundle.graphs.items()
    ]
    if model is not None:
        run = partial(get_exporter().run_sample, model, bundle)
        found.append(compare(WHOLE, WHOLE, run, 1))
    return found


def reference_key(graph: str, index: int, direction: str, name: str) -> str:
    return f"{graph}/{index}/{direction}/{name}"


def cosine(found: np.ndarray, expected: np.ndarray) -> float:
    """0 where the shapes differ or a value is not finite."""
    a, b = (array.astype(np.float64).ravel() for array in (found, expected))
    if found.shape != expected.shape or not np.isfinite(a).all() or not np.isfinite(b).all():
        return 0.0
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / norms) if norms else float(np.array_equal(a, b))


def lowest_cosine(found: Arrays, expected: Arrays) -> float:
    return min(cosine(found[name], y) if name in found else 0.0 for name, y in expected.items())
