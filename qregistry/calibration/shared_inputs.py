"""Layers that read one input: from its statistics to their quantized weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Array, Module, Tensor, asarray_like, namespace, to_numpy
from qregistry.base.errors import error_context
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.linear import PackedLinearMethod
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.quantizers.channels import ROWS, Channels, choose_factors, static_scales
from qregistry.numerics.quantizers.gptq import Compensator
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight

from .folding import FoldSite
from .harness import Harness, Tap
from .options import Calibration
from .statistics import InputStatistics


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
        unrotated = not scheme.hadamard  # a rotation mixes channels
        return cls(
            gptq=options.rounding == "gptq" or (options.rounding == "auto" and not plain),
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
        self.inputs = [
            InputStatistics(slot.shape[1], self.techniques.hadamard, self.techniques.gptq)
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
        for number, expert in enumerate(experts):
            quantizer = self._quantizer(number)
            factors = self._factors(number)
            for (slot, asked), layer, method in zip(self.layers, opened, methods, strict=True):
                weight = self.harness.array(backend.float_weight(layer, expert))
                extras = {}
                if in_layer:
                    weight = weight * asarray_like(weight, factors)
                    extras["column_scale"] = 1 / factors
                with error_context(slot.name or "the layer"):
                    done = quantizer(weight, method.scheme)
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

    def _quantizer(self, number: int) -> Callable[[Array, Scheme], QuantizedWeight]:
        """A function from a scaled float weight and its scheme to the quantized weight."""
        inputs = self.inputs[number]
        factors = self._factors(number)
        if not inputs.count:
            return lambda w, scheme: quantize_weight(w, scheme, loops=loops_for(w))
        if self.techniques.gptq:
            hessian = inputs.hessian()
            hessian /= asarray_like(hessian, factors)
            hessian /= asarray_like(hessian, factors[:, None])
            return Compensator(hessian, loops_for(hessian))
        energy = inputs.energy / factors**2
        energy /= energy.max()
        return lambda w, scheme: quantize_weight(w, scheme, asarray_like(w, energy), loops_for(w))

    def _choose(
        self, opened: list[Module], expert: int | None, ties: np.ndarray | None = None
    ) -> np.ndarray | None:
        inputs = self.inputs[expert or 0]
        price = inputs.energy
        if self.techniques.gptq:  # only the part that other columns cannot make up for counts
            hessian: Array = inputs.hessian()
            linalg = namespace(hessian).linalg
            price = 1 / to_numpy(linalg.diagonal(linalg.inv(hessian)))
        layers = []
        for layer, (slot, scheme) in zip(opened, self.layers, strict=True):
            step = max(1, slot.shape[0] // ROWS)
            rows = self.harness.backend.float_weight(layer, expert)[::step]
            scheme = replace(scheme, input=None) if self.activations == "a16" else scheme
            layers.append((to_numpy(self.harness.array(rows)), scheme))
        return choose_factors(layers, Channels(price, inputs.low, inputs.high, inputs.sample), ties)
