"""Layers that read one input: from its statistics to their quantized weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Array, Module, Tensor, asarray_like, cast, to_numpy
from qregistry.base.errors import error_context
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.linear import PackedLinearMethod
from qregistry.numerics.quantizers import quantize_stack, quantize_weight
from qregistry.numerics.quantizers.channels import ROWS, Channels, choose_factors, static_scales
from qregistry.numerics.quantizers.gptq import Compensator, inverse_diagonal
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight

from .folding import FoldSite
from .harness import Harness, Tap
from .loops import calibrating_loops, round_to_nearest
from .options import Calibration
from .statistics import InputStatistics

# A tied head's rows are also looked up, and there an error counts alike in every column.
LOOKUP_SHARE = 0.25

Quantizer = Callable[[list[Array], Scheme], list[QuantizedWeight]]


@dataclass(frozen=True)
class Techniques:
    """What the options mean for a scheme. Layers share statistics only if they share this."""

    gptq: bool
    fold: bool
    column_scale: bool  # factors that cannot be folded stay in the layer
    hadamard: int

    @classmethod
    def of(cls, scheme: Scheme, options: Calibration) -> "Techniques":
        plain = scheme.algorithm == "rtn"
        scaling = options.scaling
        if scaling == "auto":
            scaling = "none" if plain else "fold"
        rounding = options.rounding
        if rounding == "auto":
            rounding = "nearest" if plain or options.is_quick else "gptq"
        unrotated = not scheme.hadamard  # a rotation mixes channels
        return cls(
            gptq=rounding == "gptq",
            fold=unrotated and not scheme.column_scale and scaling != "none",
            column_scale=unrotated and (scheme.column_scale or scaling == "all"),
            hadamard=scheme.hadamard,
        )


@dataclass
class SharedInputGroup:
    """Float layers with one input, or one stack of experts.

    Attributes:
        inputs: The statistics of each expert, or else the one.
        factors: For each of those, the channel factors if there are any.
    """

    harness: Harness
    layers: list[tuple[Slot, Scheme]]
    techniques: Techniques
    activations: str
    fold: FoldSite | None = None
    mask: np.ndarray | None = None  # the present batch's tokens that are not padding
    factors: dict[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        slot, _ = self.layers[0]
        floor = LOOKUP_SHARE if slot.tied else 0.0
        self.inputs = [
            InputStatistics(slot.shape[1], self.techniques.hadamard, self.techniques.gptq, floor)
            for _ in slot.layers()
        ]

    @property
    def names(self) -> list[str]:
        return [slot.name for slot, _ in self.layers]

    @property
    def hessian_bytes(self) -> int:
        width = self.layers[0][0].shape[1]
        return 4 * width**2 * len(self.inputs) if self.techniques.gptq else 0

    def taps(self) -> list[Tap]:
        latest: tuple[Tensor | None, str] = None, ""

        def tap(slot: Slot) -> list[Tap]:
            def listen(expert: int, x: Tensor) -> None:
                nonlocal latest
                if x is latest[0] and slot.name != latest[1]:
                    return
                latest = x, slot.name
                rows = self.harness.array(x).reshape(-1, slot.shape[1])
                if self.mask is not None and tuple(x.shape[:-1]) == self.mask.shape:
                    rows = rows[asarray_like(rows, self.mask.reshape(-1))]
                with self.harness.backend.full_precision():  # the model may use autocast itself
                    self.inputs[expert].add(rows)

            return self.harness.taps(slot, listen)

        return [wrapper for slot, _ in self.layers for wrapper in tap(slot)]

    def fold_factors(self) -> np.ndarray | None:
        """Choose factors and move them into the float model. Returns the source's."""
        if not (self.fold and self.inputs[0].count):
            return None
        factors = self._choose([slot.open() for slot, _ in self.layers], None, self.fold.ties)
        if factors is None:
            return None
        self.factors[0] = self.fold.apply(factors)
        return self.fold.per_channel(self.factors[0])

    def quantize(self) -> None:
        """Install the weights. An expert that saw no token is rounded as if uncalibrated."""
        backend = self.harness.backend
        opened = [slot.open() for slot, _ in self.layers]
        experts: list[int | None] = [*range(self.layers[0][0].experts)] or [None]
        seen = any(inputs.count for inputs in self.inputs)
        in_layer = seen and self.techniques.column_scale and not self.fold
        for number, expert in enumerate(experts):
            own = in_layer and self.inputs[number].count
            if own and (factors := self._choose(opened, expert)) is not None:
                self.factors[number] = factors
        # Experts share one input range: engines expect it, and a rare expert has seen too little.
        low = np.stack([each.low / self._factors(n) for n, each in enumerate(self.inputs)])
        high = np.stack([each.high / self._factors(n) for n, each in enumerate(self.inputs)])
        methods = [PackedLinearMethod(s, backend, self.activations) for _, s in self.layers]
        for layer, method in zip(opened, methods, strict=True):
            method.create_weights(layer)
        for batch in methods[0].batches(opened[0], self.layers[0][0].shape):
            factors = np.stack([self._factors(number) for number in batch])
            quantizer = self._quantizer(batch, factors)
            for (slot, asked), layer, method in zip(self.layers, opened, methods, strict=True):
                floats = [backend.array(backend.float_weight(layer, experts[n])) for n in batch]
                extras = {}
                if in_layer:
                    columns = asarray_like(floats[0], factors)
                    floats = [cast(w, "float32") * f for w, f in zip(floats, columns, strict=True)]
                    extras["column_scale"] = 1 / factors
                static = asked.input if seen and asked.input and asked.input.static else None
                for name, value in static_scales(low, high, static).items() if static else ():
                    extras[name] = np.tile(value, (len(batch), 1))
                arrays = {name: asarray_like(floats[0], array) for name, array in extras.items()}
                with error_context(slot.name or "the layer"):
                    done = quantizer(floats, method.scheme)
                    scheme = done[0].scheme
                    scheme = replace(scheme, input=static or scheme.input, column_scale=in_layer)
                    weights = [
                        replace(weight, scheme=scheme, **{k: a[n] for k, a in arrays.items()})
                        for n, weight in enumerate(done)
                    ]
                    method.store(layer, *weights, first=batch.start)
        for layer, method in zip(opened, methods, strict=True):
            method.adopt(layer)

    def _factors(self, number: int) -> np.ndarray:
        return self.factors.get(number, np.ones_like(self.inputs[number].low))

    def _quantizer(self, batch: range, factors: np.ndarray) -> Quantizer:
        """For one batch of experts, whose columns have been multiplied by `factors`."""
        inputs = [self.inputs[number] for number in batch]

        @lru_cache(1)  # the layers of a group share one; each expert's is dropped after its turn
        def compensator(number: int) -> Compensator:
            hessian = inputs[number].hessian()
            hessian /= asarray_like(hessian, factors[number])
            hessian /= asarray_like(hessian, factors[number, :, None])
            return Compensator(hessian, calibrating_loops(hessian))

        def energy(number: int) -> np.ndarray:
            energy = inputs[number].energy / factors[number] ** 2
            return energy / energy.max()

        def one(number: int, weight: Array, scheme: Scheme) -> QuantizedWeight:
            if not inputs[number].count:
                return quantize_weight(weight, scheme, loops=loops_for(weight))
            if self.techniques.gptq:
                return compensator(number)(weight, scheme)
            return round_to_nearest(weight, scheme, asarray_like(weight, energy(number)))

        def quantize(weights: list[Array], scheme: Scheme) -> list[QuantizedWeight]:
            if len(batch) == 1 or self.techniques.gptq:
                return [one(number, weight, scheme) for number, weight in enumerate(weights)]
            loops = loops_for(weights[0])
            done: dict[int, QuantizedWeight] = {}
            if seen := [n for n, each in enumerate(inputs) if each.count]:
                energies = asarray_like(weights[0], np.stack([*map(energy, seen)]))
                found = quantize_stack([weights[n] for n in seen], scheme, loops, energies)
                done |= zip(seen, found, strict=True)
            if idle := [n for n in range(len(batch)) if n not in seen]:
                found = quantize_stack([weights[n] for n in idle], scheme, loops)
                done |= zip(idle, found, strict=True)
            return [done[number] for number in range(len(batch))]

        return quantize

    def _choose(
        self, opened: list[Module], expert: int | None, ties: np.ndarray | None = None
    ) -> np.ndarray | None:
        inputs = self.inputs[expert or 0]
        price = inputs.energy
        if self.techniques.gptq:  # only the part that other columns cannot make up for counts
            price = 1 / to_numpy(inverse_diagonal(inputs.hessian()))
        layers = []
        for layer, (slot, scheme) in zip(opened, self.layers, strict=True):
            step = max(1, slot.shape[0] // ROWS)
            rows = self.harness.backend.float_weight(layer, expert)[::step]
            scheme = replace(scheme, input=None) if self.activations == "a16" else scheme
            layers.append((to_numpy(self.harness.array(rows)), scheme))
        return choose_factors(
            layers,
            Channels(price, inputs.low, inputs.high, inputs.sample),
            ties,
            calibrating_loops(layers[0][0]),
        )
