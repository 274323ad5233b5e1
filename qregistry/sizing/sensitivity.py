"""What each layer's rounding error costs at the model's output.

An error d in a layer's output adds about (g . d) ** 2 / 2 to the KL divergence, where g is the
gradient for labels that are drawn from the model's own prediction. One backward pass gives g for
all layers, and it also runs through quantized ones, so the float model is not needed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Array, Tensor, asarray_like, cast, namespace, to_numpy
from qregistry.base.errors import QuantizationError, error_context
from qregistry.calibration import Calibration
from qregistry.calibration.data import batches_for, draw
from qregistry.calibration.harness import Harness, Tap
from qregistry.calibration.loops import calibrating_loops
from qregistry.calibration.statistics import InputStatistics
from qregistry.naming.names import parts_of
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.quantizers.channels import Channels, choose_factors
from qregistry.numerics.scheme import Scheme

ROWS = 64  # of each weight, on which the schemes are tried
TOKENS = 2048  # of a text; sensitivity needs far fewer than GPTQ does


def measure(
    harness: Harness,
    slots: Sequence[Slot],
    float_weight: Callable[[Slot], Array],
    schemes: Sequence[Scheme],
    options: Calibration,
) -> dict[str, np.ndarray]:
    """The loss that each scheme would add, for each of the slots that the data reaches."""
    if not options.is_quick:
        options = options.model_copy(update={"tokens": min(options.tokens or TOKENS, TOKENS)})
    probes = [_probe(harness, slot) for slot in slots]
    rng = np.random.default_rng(options.seed)

    def loss_of(batch: object, zero: Tensor) -> Tensor:
        with harness.wrapped([probe.tap(zero) for probe in probes]):
            return _loss(harness, harness.call(batch, use_cache=False, return_dict=True), rng)

    with harness.backend.evaluating(harness.model):
        batches = batches_for(harness, options, 0, False)
        for number, batch in enumerate(batches):
            with error_context(f"batch {number}"):
                harness.backend.backpropagate(partial(loss_of, batch))
            options.progress("measuring", number + 1, len(batches))
        errors = {}
        for done, probe in enumerate(probes, 1):
            if probe.rows.any():
                errors[probe.slot.name] = probe.errors(float_weight, schemes)
            options.progress("comparing widths", done, len(probes))
    return errors


def _loss(harness: Harness, output: Any, rng: np.random.Generator) -> Tensor:
    """Its gradient is a random one, whose square weighs errors as KL or the squared error does."""
    logits = getattr(output, "logits", None)
    result = next(_floats(harness, output), None) if logits is None else logits
    if result is None:
        raise QuantizationError("it gives no float tensor, by which to weigh the layers")
    if logits is None or logits.shape[-1] < 2:
        gradient = rng.standard_normal(result.shape, np.float32)
    else:
        scores = to_numpy(harness.array(logits)).reshape(-1, logits.shape[-1])
        gradient = scores - scores.max(axis=1, keepdims=True)
        labels = draw(scores, rng)
        np.exp(gradient, out=gradient)
        gradient /= gradient.sum(axis=1, keepdims=True)
        gradient[np.arange(len(labels)), labels] -= 1
    backend = harness.backend
    weighted: Any = backend.tensor(gradient.reshape(result.shape), result, backend.dtype(result))
    return (weighted * result).sum()


def _floats(harness: Harness, output: Any) -> Iterator[Tensor]:
    found: list[Tensor] = []
    harness.map(found.append, dict(output) if isinstance(output, dict) else output)
    return (tensor for tensor in found if "float" in harness.backend.dtype(tensor))


def _probe(harness: Harness, slot: Slot) -> "_Probe":
    if slot.experts:
        return _StackProbe(harness, slot)
    return (_TableProbe if slot.kind == "embedding" else _Probe)(harness, slot)


@dataclass
class _Probe:
    """Watches a linear layer. An error e in W[i, j] costs about rows[i] * columns[j] * e ** 2."""

    harness: Harness
    slot: Slot

    def __post_init__(self) -> None:
        self.rows, self.columns = (np.zeros(size) for size in self.slot.shape)
        self.inputs = InputStatistics(self.slot.shape[1], kept=0)

    def tap(self, zero: Any, name: str | None = None) -> Tap:
        def watch(forward: Callable, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            first = next(_floats(self.harness, output))
            y: Any = first + zero.to(first.dtype)  # the backward pass must come this way
            y.register_hook(partial(self._hook, (*args, *kwargs.values())[0], first.detach()))
            return self.harness.map(lambda tensor: y if tensor is first else tensor, output)

        return self.slot.name if name is None else name, watch

    def errors(
        self, float_weight: Callable[[Slot], Array], schemes: Sequence[Scheme]
    ) -> np.ndarray:
        """Calibration is stood in for by its channel scaling, which brings most of its gain."""
        rows, costs = _sample(float_weight(self.slot), self.rows)
        energy = self.inputs.energy
        channels = Channels(energy, self.inputs.low, self.inputs.high, self.inputs.sample)
        factors = choose_factors(
            [(rows, schemes[len(schemes) // 2])], channels, None, calibrating_loops(rows)
        )
        factors = np.ones_like(energy) if factors is None else factors
        importance = energy / factors**2
        misses = _misses(rows * factors, schemes, importance / importance.max())
        return np.array([costs @ miss @ (self.columns / factors**2) for miss in misses])

    def _hook(self, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        squares = self._matrix(gradient) ** 2
        if namespace(squares).all(namespace(squares).isfinite(squares)):
            self._add(x, y, squares)

    def _add(self, x: Tensor, y: Tensor, squares: Array) -> None:
        inputs = self._matrix(x)
        self.inputs.add(inputs)
        energies = inputs * inputs
        self.columns += to_numpy(squares.sum(1) @ energies)
        self.rows += to_numpy(energies.sum(1) @ squares)

    def _matrix(self, tensor: Tensor) -> Array:
        return self.harness.array(tensor).reshape(-1, tensor.shape[-1])


class _TableProbe(_Probe):
    """Watches an embedding. Its errors count against its output, which a model may have scaled."""

    def errors(
        self, float_weight: Callable[[Slot], Array], schemes: Sequence[Scheme]
    ) -> np.ndarray:
        table = float_weight(self.slot)
        prices = self.rows / _energies(table).clip(1e-30)
        rows, costs = _sample(table, prices)
        columns = self.columns / self.columns.sum() * prices.sum()
        return np.array([costs @ miss @ columns for miss in _misses(rows, schemes)])

    def _add(self, x: Tensor, y: Tensor, squares: Array) -> None:
        ids = to_numpy(self.harness.backend.array(x)).reshape(-1)
        self.columns += to_numpy(squares.sum(0))
        np.add.at(self.rows, ids, to_numpy(squares.sum(1) * (self._matrix(y) ** 2).sum(1)))


class _StackProbe(_Probe):
    """Watches the module around a stack of experts, whose output has their relative error."""

    def tap(self, zero: Any, name: str | None = None) -> Tap:
        return super().tap(zero, self.slot.name.rpartition(".")[0].rpartition(".")[0])

    def errors(
        self, float_weight: Callable[[Slot], Array], schemes: Sequence[Scheme]
    ) -> np.ndarray:
        rows = np.random.default_rng(0).standard_normal((ROWS, self.slot.shape[1]), np.float32)
        parts = len(parts_of(self.slot.name)) or 1
        return np.array([parts * self.rows[0] * miss.mean() for miss in _misses(rows, schemes)])

    def _add(self, x: Tensor, y: Tensor, squares: Array) -> None:
        self.rows[0] += float(squares.sum(1) @ (self._matrix(y) ** 2).mean(1))


def _sample(weight: Array, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows drawn by their likely cost, and weights that make them stand for all, summing to 1."""
    shares = shares / shares.sum()
    chances = shares * _energies(weight).clip(1e-30)
    chances /= chances.sum()
    drawn = np.searchsorted(chances.cumsum(), (np.arange(ROWS) + 0.5) / ROWS)
    rows = to_numpy(cast(weight[asarray_like(weight, drawn)], "float32"))
    return rows, shares[drawn] / chances[drawn] / ROWS


def _energies(weight: Array) -> np.ndarray:
    """Each row's sum of squares."""
    bands = (cast(weight[start : start + 4096], "float32") for start in range(0, len(weight), 4096))
    return np.concatenate([to_numpy((band * band).sum(1)) for band in bands]).astype(np.float64)


def _misses(
    rows: np.ndarray, schemes: Sequence[Scheme], energy: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """The squared error of each value, under each scheme."""
    for scheme in schemes:
        yield (quantize_weight(rows, scheme, energy, calibrating_loops(rows)).values() - rows) ** 2
