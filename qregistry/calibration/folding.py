"""Moving channel factors into the norm or linear layer that makes the channels.

No table of architectures says where that is right. The module that ran just before is tried with
powers of two, which change no rounding: the block's output must stay the same.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Tensor, beside, to_numpy
from .harness import Harness, alike


@dataclass
class Fold:
    """`ties` gives the source's channel behind each input of the readers, which are float layers."""

    harness: Harness
    source: str
    readers: list[str]
    ties: np.ndarray

    @classmethod
    def propose(cls, harness: Harness, source: str, readers: list[str]) -> "Fold | None":
        """The inputs may be the source's last outputs, or the values of shared key heads."""
        attention = harness.modules[source.rpartition(".")[0]]
        fold = cls(harness, source, readers, np.empty(0))
        ties = np.arange(fold._weight(readers[0]).shape[1])
        made = fold._weight(source).shape
        repeats, size = (getattr(attention, n, 0) for n in ("num_key_value_groups", "head_dim"))
        if len(made) == 2 and isinstance(repeats, int) and repeats and size:
            ties = ties // (repeats * size) * size + ties % size
        fold.ties = ties
        return fold if ties.max() < made[0] else None

    def holds(self, run: Callable[[], np.ndarray], expected: np.ndarray) -> bool:
        """Whether scaling leaves the result of `run` as it is. The model is left unchanged."""
        backend = self.harness.backend
        tensors = [*self._source_tensors(), *map(self._weight, self.readers)]
        saved = [tensor.clone() for tensor in tensors]
        powers = 2.0 ** np.random.default_rng(0).choice([-1, 1], self.ties.max() + 1)
        # float16 loses the last bits of its smallest weights.
        tolerance = 1e-3 if backend.dtype(tensors[-1]) == "float16" else 1e-6
        try:
            self.apply(powers.astype(np.float32)[self.ties])
            return alike(run(), expected, tolerance)
        finally:
            for tensor, values in zip(tensors, saved, strict=True):
                backend.write(tensor, backend.array(values))

    def apply(self, factors: np.ndarray) -> np.ndarray:
        """Scale the readers' columns up and the source down. Returns the factors as they fell."""
        harness, own = self.harness, self.per_channel(factors)
        weight, *bias = self._source_tensors()
        divisor = np.concatenate([np.ones(weight.shape[0] - len(own), np.float32), own])
        if len(weight.shape) == 1:  # the readers make up for the rounding of a 16-bit norm
            before = to_numpy(harness.array(weight)).copy()
            harness.backend.write(weight, before / divisor)
            after = to_numpy(harness.array(weight))
            divisor = np.divide(before, after, out=divisor, where=after != 0)
        else:
            self._scale(weight, 1 / divisor[:, None])
        for tensor in bias:
            self._scale(tensor, 1 / divisor)
        factors = divisor[-len(own) :][self.ties]
        for reader in self.readers:
            self._scale(self._weight(reader), factors)
        return factors

    def per_channel(self, factors: np.ndarray) -> np.ndarray:
        """The factor of each of the source's channels that the readers see."""
        return factors[np.unique(self.ties, return_index=True)[1]]

    def _scale(self, tensor: Tensor, factors: np.ndarray) -> None:
        values = self.harness.array(tensor)
        self.harness.backend.write(tensor, values * beside(values, factors))

    def _weight(self, name: str) -> Tensor:
        module, backend = self.harness.modules[name], self.harness.backend
        return module.weight if len(module.weight.shape) == 1 else backend.float_weight(module)

    def _source_tensors(self) -> list[Tensor]:
        bias = self.harness.modules[self.source]._parameters.get("bias")
        return [self._weight(self.source)] + ([] if bias is None else [bias])


def unshared(harness: Harness) -> set[str]:
    """The norms and float linear layers whose tensors belong to them alone."""
    backend = harness.backend
    users = Counter(tensor.data_ptr() for tensor in backend.state(harness.model).values())

    def fits(name: str, module: Any) -> bool:
        weight, slot = module._parameters.get("weight"), backend.slot(module, name)
        if weight is None or weight.data_ptr() == 0:  # offloaded weights cannot be changed
            return False
        plain = (slot.kind != "embedding" and not slot.obstacle) if slot else len(weight.shape) == 1
        own = (tensor for tensor in module._parameters.values() if tensor is not None)
        return plain and all(users[tensor.data_ptr()] == 1 for tensor in own)

    return {name for name, module in harness.modules.items() if fits(name, module)}


def trace(
    harness: Harness, names: list[str], run: Callable[[], np.ndarray]
) -> tuple[list[tuple[str | None, list[str]]], np.ndarray]:
    """Sets of linear layers that read one tensor, each after the module that ran before it.

    Modules that run more than once take no part. Also returns the result of `run`.
    """
    order: list[str] = []
    sets: list[tuple[str | None, list[str]]] = []
    latest = None

    def record(name: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        nonlocal latest
        x = (*args, *kwargs.values(), None)[0]
        if len(harness.modules[name].weight.shape) == 2:
            if x is not latest or not sets:
                sets.append((order[-1] if order else None, []))
            sets[-1][1].append(name)
            latest = x
        order.append(name)
        return forward(*args, **kwargs)

    with harness.wrapped([(name, partial(record, name)) for name in names]):
        result = run()
    once = {name for name, count in Counter(order).items() if count == 1}
    return [(s if s in once else None, r) for s, r in sets if once.issuperset(r)], result
