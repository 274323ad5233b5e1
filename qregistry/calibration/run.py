"""The course of a calibration: for each block, watch it in float, scale it, then quantize it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import models
from ..arrays import to_numpy
from ..backend import Slot
from ..config import Decision
from ..errors import QuantizationError, some, warn
from ..scheme import Scheme
from .data import batches_for
from .folding import Fold, trace, unshared
from .harness import Harness
from .options import Calibration
from .readers import Readers, Recipe
from .stages import Stages, block_of
from .statistics import CacheRanges


def calibrate(
    model: Any,
    chosen: list[tuple[Slot, Decision]],
    applied: models.Applied,
    calibration: Any,
    activations: str,
) -> None:
    """Quantize the chosen layers in place, and fill in the KV scales if `applied` has a cache."""
    options, harness = Calibration.of(calibration), Harness(model)
    if applied.shards:
        raise QuantizationError("calibration needs the whole model; load it on one rank")
    layers = {
        slot.name: (slot, decision.scheme)
        for slot, decision in chosen
        if decision.scheme and _takes_calibration(slot, decision)
    }
    with harness.framework.evaluating(model):
        _Run(harness, options, layers, applied, activations).run()
    for slot, decision in chosen:
        if slot.name not in layers:
            assert decision.owner is not None
            models.convert(slot, decision.owner, harness.backend, activations)


def _takes_calibration(slot: Slot, decision: Decision) -> bool:
    coded = decision.scheme and decision.scheme.weight.element == "ccq"
    return not (coded or decision.by_own_layers or slot.kind == "embedding")


class _Run:
    def __init__(
        self,
        harness: Harness,
        options: Calibration,
        layers: dict[str, tuple[Slot, Scheme]],
        applied: models.Applied,
        activations: str,
    ) -> None:
        self.harness, self.options, self.layers = harness, options, layers
        self.applied, self.activations = applied, activations
        self.recipes = {name: Recipe.of(scheme, options) for name, (_, scheme) in layers.items()}
        self.device = None if options.device is None else harness.framework.anchor(options.device)
        self.cache = (
            applied.cache if applied.cache and applied.cache.type != "block_wise_fp8" else None
        )
        self.attention = [
            name
            for name, module in harness.modules.items()
            if self.cache and "Attention" in type(module).__name__ and hasattr(module, "layer_idx")
        ]
        widest = max((slot.shape[1] for slot, _ in layers.values()), default=0)
        batches = batches_for(harness, options, widest, bool(self.cache))
        self.stages = Stages(harness, batches, use_cache=bool(self.cache))
        # A function may run a whole pipeline, or keep state, so it is called only once.
        self.repeatable = not any(map(callable, batches))
        self.foldable = unshared(harness) if self.repeatable else set()
        self.untouched = True
        self.spoiled: list[str] = []
        self.unreached: list[str] = []

    def run(self) -> None:
        names = [*self.layers, *self.attention]
        moving = self.device is not None
        heavy = moving or any(r.compensate or r.fold for r in self.recipes.values())
        blocks = self.stages.find_blocks(names) if heavy and self.repeatable else []
        if moving and not blocks:
            warn("this model cannot be run block by block, so it is calibrated where it is")
        members: dict[str, list[str]] = {stage: [] for stage in (*blocks, "")}
        for name in dict.fromkeys([*self.harness.modules, *names]):
            members.get(block_of(name), members[""]).append(name)
        if not set(names) & set(members[""]):
            del members[""]
        for done, (stage, own) in enumerate(members.items(), 1):
            with self.stages.visit(stage, self.device):
                self._stage(stage, own)
            self.options.progress("calibrating", done, len(members))
        if self.spoiled:
            warn(f"calibration left out tokens with NaN or infinity in {some(self.spoiled)}")
        if self.unreached:
            warn(f"no batch reached these layers, so they are uncalibrated: {some(self.unreached)}")
        if self.cache and not self.applied.cache_scales:
            warn("no batch stored keys and values in a cache, so it keeps dynamic scales")

    def _stage(self, stage: str, names: list[str]) -> None:
        sets = list(self._readers(stage, names))
        ranges = {name: CacheRanges(self.harness) for name in names if name in self.attention}
        taps = [tap for readers in sets for tap in readers.taps()]
        with self.harness.wrapped(taps + [(name, own.tap) for name, own in ranges.items()]):
            for number, batch in enumerate(self.stages.batches):
                mask = self._unpadded(batch)
                for readers in sets:
                    readers.mask = mask
                self.stages.advance(stage, number)
        for readers in sets:
            self.spoiled += readers.names * any(inputs.spoiled for inputs in readers.inputs)
            self.unreached += readers.names * all(not inputs.count for inputs in readers.inputs)
        if self.spoiled and self.untouched:  # later, stopping would leave half a model
            raise QuantizationError(
                f"the calibration data gives NaN or infinity in {some(self.spoiled)}; check the "
                "batches, or use bfloat16 or float32 if float16 overflows"
            )
        self.untouched = False
        for readers in sets:
            factors = readers.fold_factors()
            if readers.fold and factors is not None:
                own = ranges.get(readers.fold.source.rpartition(".")[0])
                if own and "v" in own.ends and own.ends["v"][0].size == len(factors):
                    own.ends["v"] /= factors.reshape(own.ends["v"].shape[1:])
        while sets:
            sets.pop().quantize()
        if self.cache:
            found = {name: own.scales(self.cache) for name, own in ranges.items() if own.ends}
            self.applied.cache_scales |= found

    def _readers(self, stage: str, names: list[str]) -> Iterator[Readers]:
        """A stage's layers, together where they read one input."""
        harness, left = self.harness, [name for name in names if name in self.layers]

        def run() -> np.ndarray:
            return harness.values(self.stages.run(stage))

        def readers(members: list[str], fold: Fold | None = None) -> Readers:
            layers = [self.layers[name] for name in members]
            return Readers(harness, layers, self.recipes[members[0]], self.activations, fold)

        if left and self.repeatable:
            sets, expected = trace(harness, [n for n in names if n in self.foldable], run)
            for source, members in sets:
                recipe, *others = {self.recipes.get(name) for name in members}
                if recipe is None or others:
                    continue
                fold = Fold.propose(harness, source, members) if source and recipe.fold else None
                yield readers(members, fold if fold and fold.holds(run, expected) else None)
                left = [name for name in left if name not in members]
        yield from (readers([name]) for name in left)

    def _unpadded(self, batch: Any) -> np.ndarray | None:
        mask = batch.get("attention_mask") if isinstance(batch, dict) else None
        if mask is None or len(mask.shape) != 2 or self.harness.setting("is_encoder_decoder"):
            return None
        return to_numpy(self.harness.array(mask)) > 0
