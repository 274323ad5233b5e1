"""Comparing a bundle with the quantized torch model, whose outputs export recorded."""

import pkgutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.headers import read_safetensors
from ..errors import QuantizationError, about
from .artifacts import REFERENCE
from .bundle import Arrays, Bundle

MIN_COSINE = 0.999
WHOLE = "whole model"  # no graph can have this name


class Comparison(NamedTuple):
    """`cosine` is the lowest over a graph's outputs and examples."""

    name: str
    cosine: float

    @property
    def passed(self) -> bool:
        return self.cosine >= MIN_COSINE


def verify(bundle: Bundle, model: Any = None) -> list[Comparison]:
    """Run each graph. Given the float model, also run that with the bundle attached to it."""
    path = bundle.folder / REFERENCE
    with about(path):
        stored = read_safetensors(path)

    def examples(graph: str, count: int) -> Iterator[list[Arrays]]:
        for index in range(count):
            prefixes = (reference_key(graph, index, side, "") for side in ("inputs", "outputs"))
            inputs, outputs = (
                {k.removeprefix(p): h.read() for k, h in stored.items() if k.startswith(p)}
                for p in prefixes
            )
            if not outputs:
                raise QuantizationError(f"{path} holds no outputs of {graph}; export it again")
            yield [inputs, outputs]

    found = []
    for name, graph in bundle.graphs.items():
        each = [_lowest(bundle.run(name, x), y) for x, y in examples(name, graph.examples)]
        found.append(Comparison(bundle.file(name), min(each)))
    if model is not None:
        run = pkgutil.resolve_name("qregistry_torch.export.runtime:run_sample")
        found += [
            Comparison(WHOLE, _lowest(run(model, bundle, x), y)) for x, y in examples(WHOLE, 1)
        ]
    return found


def reference_key(graph: str, index: int, side: str, name: str) -> str:
    return f"{graph}/{index}/{side}/{name}"


def cosine(found: np.ndarray, expected: np.ndarray) -> float:
    """0 where the shapes differ or a value is not finite."""
    a, b = (array.astype(np.float64).ravel() for array in (found, expected))
    if found.shape != expected.shape or not np.isfinite(a).all() or not np.isfinite(b).all():
        return 0.0
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / norms) if norms else float(np.array_equal(a, b))


def _lowest(found: Arrays, expected: Arrays) -> float:
    return min(cosine(found[name], y) if name in found else 0.0 for name, y in expected.items())
