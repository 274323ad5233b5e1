"""Layers that read one input: from its statistics to their quantized weights."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Array, Tensor, asarray_like, namespace, to_numpy
from qregistry.base.errors import error_context
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.linear import PackedLinearMethod
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.quantizers.channels import ROWS, Channels, choose_factors, static_scales
from qregistry.numerics.quantizers.gptq import Compensator
from qregistry.numerics.scheme import Scheme

from .folding import FoldSite
from .harness import Harness, Wrapper
from .options import Calibration
from .statistics import Inputs


@dataclass(frozen=True)
class Recipe:
    """What the options mean for a scheme. Layers share statistics only if they share this."""

    compensate: bool
    fold: bool
    column_scale: bool  # factors that cannot be folded stay in the layer
    hadamard: int

    @classmethod
    def of(cls, scheme: Scheme, options: Calibration) -> "Recipe":
        plain, free = scheme.algorithm == "rtn", not scheme.hadamard  # a rotation mixes channels
        scaling = options.scaling if options.scaling != "auto" else "none" if plain else "fold"
        return cls(
            options.rounding == "gptq" or (options.rounding == "auto" and not plain),
            free and not scheme.column_scale and scaling != "none",
            free and (scheme.column_scale or scaling == "all"),
            scheme.hadamard,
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
    recipe: Recipe
    activations: str
    fold: FoldSite | None = None
    mask: np.ndarray | None = None  # the present batch's tokens that are not padding
    factors: dict[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        slot, recipe = self.layers[0][0], self.recipe
        self.inputs = [
            Inputs(slot.shape[1], recipe.hadamard, recipe.compensate) for _ in slot.layers()
        ]

    @property
    def names(self) -> list[str]:
        return [slot.name for slot, _ in self.layers]

    @property
    def moment_bytes(self) -> int:
        return 4 * self.layers[0][0].shape[1] ** 2 * len(self.inputs) * self.recipe.compensate

    def taps(self) -> list[tuple[str, Wrapper]]:
        latest: tuple[Any, str] = None, ""

        def tap(slot: Slot) -> list[tuple[str, Wrapper]]:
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
        """Turn the layers. An expert that saw no token is rounded as it is without calibration."""
        backend, opened = self.harness.backend, [slot.open() for slot, _ in self.layers]
        experts: list[Any] = list(range(self.layers[0][0].experts)) or [None]
        seen = any(inputs.count for inputs in self.inputs)
        in_layer = seen and self.recipe.column_scale and not self.fold
        for number, expert in enumerate(experts):
            own = in_layer and self.inputs[number].count
            if own and (factors := self._choose(opened, expert)) is not None:
                self.factors[number] = factors
        # Experts share one input range: engines expect it, and a rare expert has seen too little.
        ends = [
            (i.low / self._factors(n), i.high / self._factors(n)) for n, i in enumerate(self.inputs)
        ]
        low, high = np.stack(ends, axis=1)
        methods = [PackedLinearMethod(s, backend, self.activations) for _, s in self.layers]
        for layer, method in zip(opened, methods, strict=True):
            method.create_weights(layer)
        for number, expert in enumerate(experts):
            rounder, factors = self._rounder(number), self._factors(number)
            for (slot, asked), layer, method in zip(self.layers, opened, methods, strict=True):
                weight, extras = self.harness.array(backend.float_weight(layer, expert)), {}
                if in_layer:
                    weight, extras["column_scale"] = (
                        weight * asarray_like(weight, factors),
                        1 / factors,
                    )
                with error_context(slot.name or "the layer"):
                    done = rounder(weight, method.scheme)
                    scheme = replace(done.scheme, column_scale=in_layer)
                    if seen and asked.input and asked.input.static:
                        scheme = replace(scheme, input=asked.input)
                        extras |= static_scales(low, high, asked.input)
                    arrays = {name: asarray_like(weight, array) for name, array in extras.items()}
                    method.store(layer, replace(done, scheme=scheme, **arrays), first=number)
        for layer, method in zip(opened, methods, strict=True):
            method.adopt(layer)

    def _factors(self, number: int) -> np.ndarray:
        return self.factors.get(number, np.ones_like(self.inputs[number].low))

    def _rounder(self, number: int) -> Any:
        """A function from a scaled float weight and its scheme to the quantized weight."""
        inputs, factors = self.inputs[number], self._factors(number)
        if not inputs.count:
            return lambda w, scheme: quantize_weight(w, scheme, loops=loops_for(w))
        if self.recipe.compensate:
            moments = inputs.moments()
            moments /= asarray_like(moments, factors)
            moments /= asarray_like(moments, factors[:, None])
            return Compensator(moments, loops_for(moments))
        energy = inputs.energy / factors**2
        energy /= energy.max()
        return lambda w, scheme: quantize_weight(w, scheme, asarray_like(w, energy), loops_for(w))

    def _choose(
        self, opened: list[Any], expert: int | None, ties: np.ndarray | None = None
    ) -> np.ndarray | None:
        inputs, backend = self.inputs[expert or 0], self.harness.backend
        price = inputs.energy
        if self.recipe.compensate:  # only the part that other columns cannot make up for counts
            moments: Array = inputs.moments()
            linalg = namespace(moments).linalg
            price = 1 / to_numpy(linalg.diagonal(linalg.inv(moments)))
        layers = []
        for layer, (slot, scheme) in zip(opened, self.layers, strict=True):
            rows = backend.float_weight(layer, expert)[:: max(1, slot.shape[0] // ROWS)]
            scheme = replace(scheme, input=None) if self.activations == "a16" else scheme
            layers.append((to_numpy(self.harness.array(rows)), scheme))
        return choose_factors(layers, Channels(price, inputs.low, inputs.high, inputs.sample), ties)
