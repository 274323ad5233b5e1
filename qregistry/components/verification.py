"""Comparing a bundle with the quantized torch model, whose outputs export recorded."""

from collections.abc import Callable, Iterator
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
    """Attributes:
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

    def examples(graph: str, count: int) -> Iterator[list[Arrays]]:
        for index in range(count):
            prefixes = (
                reference_key(graph, index, direction, "") for direction in ("inputs", "outputs")
            )
            inputs, outputs = (
                {k.removeprefix(p): h.read() for k, h in stored.items() if k.startswith(p)}
                for p in prefixes
            )
            if not outputs:
                raise QuantizationError(f"{path} holds no outputs of {graph}; export it again")
            yield [inputs, outputs]

    def compare(graph: str, label: str, run: Callable[[Arrays], Arrays], count: int) -> Comparison:
        found = min(lowest_cosine(run(x), y) for x, y in examples(graph, count))
        return Comparison(label, found, bundle.repeatability.get(graph, 1.0))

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
