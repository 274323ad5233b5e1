"""Moving channel factors into the norm or linear layer that makes the channels.

No table of architectures says where that is right. The module that ran just before is tried with
powers of two, which change no rounding: the block's output must stay the same.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Array, Tensor, to_numpy
from qregistry.numerics.folds import Fold, fold_of, set_fold

from .harness import Harness, alike


@dataclass
class FoldSite:
    """`ties` gives the source's channel behind each input of the consumers."""

    harness: Harness
    source: str
    consumers: list[str]
    ties: np.ndarray

    @classmethod
    def propose(cls, harness: Harness, source: str, consumers: list[str]) -> "FoldSite | None":
        """The inputs may be the source's last outputs, or the values of shared key heads."""
        attention = harness.modules[source.rpartition(".")[0]]
        fold = cls(harness, source, consumers, np.empty(0))
        ties = np.arange(fold._weight(consumers[0]).shape[1])
        repeats, size = (getattr(attention, n, 0) for n in ("num_key_value_groups", "head_dim"))
        if fold.into_matrix and isinstance(repeats, int) and repeats and size:
            ties = ties // (repeats * size) * size + ties % size
        fold.ties = ties
        return fold if ties.max() < fold._weight(source).shape[0] else None

    @property
    def into_matrix(self) -> bool:
        return len(self._weight(self.source).shape) == 2

    def holds(self, run: Callable[[], np.ndarray], expected: Array) -> bool:
        """Whether scaling leaves the result of `run` as it is. The model is left unchanged."""
        backend = self.harness.backend
        tensors = [*self._source_tensors(), *map(self._weight, self.consumers)]
        saved = [tensor.clone() for tensor in tensors]
        powers = 2.0 ** np.random.default_rng(0).choice([-1, 1], self.ties.max() + 1)
        # float16 loses the last bits of its smallest weights.
        tolerance = 1e-3 if backend.dtype(tensors[-1]) == "float16" else 1e-6
        try:
            self._scale_all(powers.astype(np.float32)[self.ties])
            return alike(run(), expected, tolerance)
        finally:
            for tensor, values in zip(tensors, saved, strict=True):
                backend.write(tensor, backend.array(values))

    def apply(self, factors: np.ndarray) -> np.ndarray:
        """Scale the consumers' columns up and the source down. Returns the factors as they fell."""
        source, consumers = self._scale_all(factors)
        for name, fold in (
            dict.fromkeys(self.consumers, consumers) | {self.source: source}
        ).items():
            module = self.harness.modules[name]
            set_fold(module, (fold_of(module) or Fold()).then(fold))
        return consumers.columns

    def _scale_all(self, factors: np.ndarray) -> tuple[Fold, Fold]:
        """Returns what was done to the source, and to the consumers."""
        harness = self.harness
        own = self.per_channel(factors)
        weight, *bias = self._source_tensors()
        divisor = np.concatenate([np.ones(weight.shape[0] - len(own), np.float32), own])
        if not self.into_matrix:  # the consumers make up for the rounding of a 16-bit norm
            before = to_numpy(harness.array(weight)).copy()
            harness.backend.write(weight, before / divisor)
            after = to_numpy(harness.array(weight))
            divisor = np.divide(before, after, out=divisor, where=after != 0)
        else:
            self._scale(weight, 1 / divisor[:, None])
        for tensor in bias:
            self._scale(tensor, 1 / divisor)
        factors = divisor[-len(own) :][self.ties]
        for consumer in self.consumers:
            self._scale(self._weight(consumer), factors)
        return Fold(rows=1 / divisor), Fold(columns=factors)

    def per_channel(self, factors: np.ndarray) -> np.ndarray:
        """The factor of each of the source's channels that the consumers see."""
        return factors[np.unique(self.ties, return_index=True)[1]]

    def _scale(self, tensor: Tensor, factors: np.ndarray) -> None:
        backend = self.harness.backend  # a framework converts 16-bit floats faster than numpy
        product = tensor * backend.tensor(factors, tensor)  # type: ignore[operator]
        backend.write(tensor, backend.array(product))

    def _weight(self, name: str) -> Tensor:
        backend = self.harness.backend
        module = self.harness.modules[name]
        weight = backend.parameters(module)["weight"]
        return weight if len(weight.shape) == 1 else backend.float_weight(module)

    def _source_tensors(self) -> list[Tensor]:
        bias = self.harness.backend.parameters(self.harness.modules[self.source]).get("bias")
        return [self._weight(self.source)] + ([] if bias is None else [bias])


class Trace:
    """The order in which a model calls its norms and float linear layers, and on which tensors.

    `packed` are the layers that are quantized now, and will be float when their turn comes.
    """

    def __init__(self, harness: Harness, packed: Sequence[Slot] = ()) -> None:
        self.harness = harness
        self.packed = packed
        self.slots = {s.name: s for s in (*harness.backend.slots(harness.model), *packed)}
        self.calls: Counter[str] = Counter()
        self._groups: list[tuple[str, list[str]]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        previous = ""
        latest = None

        def record(name: str, forward: Callable, *args: Any, **kwargs: Any) -> Any:
            nonlocal previous, latest
            if name in self.slots:
                x = (*args, *kwargs.values())[0]
                if x is not latest:
                    self._groups.append((previous, []))
                self._groups[-1][1].append(name)
                latest = x
            previous = name
            self.calls[name] += 1
            return forward(*args, **kwargs)

        with self.harness.wrapped([(name, partial(record, name)) for name in self._unshared()]):
            yield

    def groups(self) -> list[tuple[str, list[str]]]:
        """Layers that run once and read one tensor, each group after the module just before it."""
        return [(s, names) for s, names in self._groups if all(self.calls[n] == 1 for n in names)]

    def fold(self, stage: str, source: str, consumers: list[str]) -> FoldSite | None:
        """A fold that is worth a trial. A layer that the first batch skips could read it too."""
        if self.slots[consumers[0]].layers()[0].is_expert:  # another library may stack them
            return None
        inside = f"{stage}.".lstrip(".")
        width = self.slots[consumers[0]].shape[1]
        idle = any(
            name.startswith(inside) and not self.calls[name] and slot.shape[1] == width
            for name, slot in self.slots.items()
            if slot.kind == "linear"
        )
        if idle or not source or not source.startswith(inside) or self.calls[source] != 1:
            return None
        return FoldSite.propose(self.harness, source, consumers)

    def _unshared(self) -> Iterator[str]:
        """Norms and linear layers whose tensors are theirs alone, and not offloaded."""
        yield from (slot.name for slot in self.packed if not (slot.experts or slot.tied))
        state = self.harness.backend.state(self.harness.model).values()
        users = Counter(t.data_ptr() for t in state if self.harness.backend.is_tensor(t))
        for name, module in self.harness.modules.items():
            parameters = self.harness.backend.parameters(module)
            weight = parameters.get("weight")
            slot = self.slots.get(name)
            if weight is None or not weight.data_ptr():
                continue
            if slot:
                plain = slot.kind != "embedding" and not slot.obstacle
            else:
                plain = len(weight.shape) == 1  # a norm
            if plain and all(users[tensor.data_ptr()] == 1 for tensor in parameters.values()):
                yield name
