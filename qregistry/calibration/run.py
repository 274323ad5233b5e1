"""The course of a calibration: for each block, watch it in float, scale it, then quantize it."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from qregistry.backend import Slot
from qregistry.base.arrays import Module, to_numpy
from qregistry.base.errors import QuantizationError, abbreviate, warn
from qregistry.config.base import Decision, QuantConfig
from qregistry.loading.quantizing import convert
from qregistry.loading.state import AdapterNeeds, QuantizationState
from qregistry.numerics.scheme import Scheme

from .data import batches_for
from .folding import FoldSite, Trace
from .harness import Harness, Tap
from .loader import RevertingLoader
from .options import Calibration
from .shared_inputs import SharedInputGroup, Techniques
from .stages import StageRunner, block_of
from .statistics import CacheRanges

HESSIAN_BYTES = 1 << 32  # gathered in one pass over the batches


def calibrate(
    model: Module,
    chosen: list[tuple[Slot, Decision]],
    state: QuantizationState,
    config: QuantConfig | None,
    calibration: object,
    activations: str,
    loader: RevertingLoader | None = None,
) -> None:
    """Quantize the chosen layers in place, and fill in the KV scales if `state` has a cache.

    The layers that a `loader` has packed are quantized anew, from its checkpoint.
    """
    options = Calibration.of(calibration)
    harness = Harness(model)
    if state.shards:
        raise QuantizationError("calibration needs the whole model; load it on one rank")
    floats = [(slot, each.scheme) for slot, each in chosen if not each.by_own_layers]
    packed = loader.layers() if loader else []
    layers = {
        slot.name: (slot, scheme.dynamic() if options.is_quick else scheme)
        for slot, scheme in (*floats, *packed)
        if scheme and not scheme.weight.number.has_code_map
        if slot.kind != "embedding" and (not slot.tied or slot.tied[0].name == slot.name)
    }
    with harness.backend.evaluating(model):
        _Run(harness, options, layers, state, activations, loader).run()
        for slot, _ in packed:
            if loader and slot.tied and slot.name in layers:
                loader.share(slot)
    for slot, _ in chosen:
        if config and slot.name not in layers:
            convert(slot, config, harness.backend, activations)


class _Run:
    def __init__(
        self,
        harness: Harness,
        options: Calibration,
        layers: dict[str, tuple[Slot, Scheme]],
        state: QuantizationState,
        activations: str,
        loader: RevertingLoader | None,
    ) -> None:
        self.loader = loader
        self.harness = harness
        self.options = options
        self.layers = layers
        self.state = state
        self.activations = activations
        self.techniques = {
            name: Techniques.of(scheme, options) for name, (_, scheme) in layers.items()
        }
        self.device = None if options.device is None else harness.backend.on_device(options.device)
        has_scales = state.cache is not None and state.cache.type != "block_wise_fp8"
        self.cached = has_scales and not options.is_quick
        self.ranges = {
            name: CacheRanges(harness)
            for name, module in harness.modules.items()
            if self.cached and "Attention" in type(module).__name__ and hasattr(module, "layer_idx")
        }
        widest = max((slot.shape[1] for slot, _ in layers.values()), default=0)
        rare = self.cached or any(
            slot.layers()[0].is_expert or (scheme.input and scheme.input.static)
            for slot, scheme in layers.values()
        )
        batches = batches_for(harness, options, widest, self.cached, rare)
        self.runner = StageRunner(harness, batches, use_cache=self.cached)
        placed = (each.slot.name for each in loader.placements) if loader else ()
        packed = [layers[name][0] for name in placed if name in layers]
        self.trace = Trace(harness, packed)
        self.no_folds = AdapterNeeds.of(harness.model).no_folds
        self.untouched = True
        self.spoiled: list[str] = []
        self.unreached: list[str] = []

    def run(self) -> None:
        names = [*self.layers, *self.ranges]
        moving = self.device is not None
        blocks = []
        tuned = any(
            each.gptq or each.fold or each.column_scale for each in self.techniques.values()
        )
        # A function may run a whole pipeline, which is too slow for trials.
        has_functions = any(map(self.harness.is_function, self.runner.batches))
        if (tuned or moving or self.loader) and not has_functions:
            with self.trace.recording():
                self.runner.run("")
            blocks = self.runner.find_blocks(names)
        if moving and not blocks:
            warn("this model cannot be run block by block, so it is calibrated where it is")
        if not blocks and any(block_of(slot.name) for slot in self.trace.packed):
            warn("this model cannot be run block by block, so all of it is in float for a while")
        members: dict[str, list[str]] = {stage: [] for stage in (*blocks, "")}
        for name in names:
            members.get(block_of(name), members[""]).append(name)
        if not members[""]:
            del members[""]
        for done, (stage, own) in enumerate(members.items(), 1):
            if self.loader:
                self.loader.revert(own)
            with self.runner.visit(stage, self.device):
                self._stage(stage, own)
            self.options.progress("calibrating", done, len(members))
        if scheme := self.state.cache:
            found = {name: own.scales(scheme) for name, own in self.ranges.items() if own.ends}
            self.state.cache_scales |= found
        self._report(tuned)

    def _report(self, tuned: bool) -> None:
        plain = all(s.algorithm == "rtn" and s == s.dynamic() for _, s in self.layers.values())
        if plain and not (tuned or self.cached):
            warn("calibration changes nothing: no scale is static, and no rounding takes data")
        if self.no_folds and any(each.fold for each in self.techniques.values()):
            warn(f"calibration folds no channel factors, as {self.no_folds} could not follow them")
        if self.spoiled:
            warn(f"calibration left out tokens with NaN or infinity in {abbreviate(self.spoiled)}")
        if self.unreached:
            warn(
                "no batch reached these layers, so they are uncalibrated: "
                f"{abbreviate(self.unreached)}"
            )
        if self.cached and not self.state.cache_scales:
            warn("no batch stored keys and values in a cache, so it keeps dynamic scales")

    def _stage(self, stage: str, names: list[str]) -> None:
        """Later layers go first: what they read, and fold their factors into, is still float."""
        waiting = list(self._groups(stage, [name for name in names if name in self.layers]))
        taps: list[Tap] = [(name, self.ranges[name].tap) for name in names if name in self.ranges]
        while True:
            groups = [waiting.pop()] if waiting else []
            while (
                waiting
                and sum(each.hessian_bytes for each in (*groups, waiting[-1])) <= HESSIAN_BYTES
            ):
                groups.append(waiting.pop())
            self._watch(stage, groups, taps, last=not waiting)
            while groups:
                self._fold(groups[0])
                groups.pop(0).quantize()
            if not waiting:
                return
            taps = []

    def _watch(
        self, stage: str, groups: list[SharedInputGroup], taps: list[Tap], last: bool
    ) -> None:
        step = self.runner.advance if last else self.runner.run
        with self.harness.wrapped(taps + [tap for group in groups for tap in group.taps()]):
            for number, batch in enumerate(self.runner.batches):
                mask = self._unpadded(batch)
                for group in groups:
                    group.mask = mask
                step(stage, number)
        for group in groups:
            if any(inputs.spoiled for inputs in group.inputs):
                self.spoiled += group.names
            if not any(inputs.count for inputs in group.inputs):
                self.unreached += group.names
        if self.spoiled and self.untouched:  # later, stopping would leave half a model
            raise QuantizationError(
                f"the calibration data gives NaN or infinity in {abbreviate(self.spoiled)}; check "
                "the batches, or use bfloat16 or float32 if float16 overflows"
            )
        self.untouched = False

    def _fold(self, group: SharedInputGroup) -> None:
        factors = group.fold_factors()
        if factors is not None and group.fold and group.fold.into_matrix:
            attention = self.ranges.get(group.fold.source.rpartition(".")[0])
            if attention:
                attention.divide_values(factors)

    def _groups(self, stage: str, left: list[str]) -> Iterator[SharedInputGroup]:
        """A stage's layers in the order of their calls, together where they read one input."""

        def run() -> np.ndarray:
            return self.harness.values(self.runner.run(stage))

        def group(members: list[str], fold: FoldSite | None = None) -> SharedInputGroup:
            layers = [self.layers[name] for name in members]
            return SharedInputGroup(
                self.harness, layers, self.techniques[members[0]], self.activations, fold
            )

        # Around finished blocks, a trial could not see what a fold does to them.
        provable = stage or not self.runner.finished
        expected = cache(run)
        for source, members in self.trace.groups():
            if not set(members) <= set(left) or len({self.techniques[n] for n in members}) > 1:
                continue
            wanted = provable and self.techniques[members[0]].fold and not self.no_folds
            fold = self.trace.fold(stage, source, members) if wanted else None
            yield group(members, fold if fold and fold.holds(run, expected()) else None)
            left = [name for name in left if name not in members]
        yield from (group([name]) for name in left)

    def _unpadded(self, batch: object) -> np.ndarray | None:
        mask = batch.get("attention_mask") if isinstance(batch, dict) else None
        if mask is None or len(mask.shape) != 2 or self.harness.setting("is_encoder_decoder"):
            return None
        return to_numpy(self.harness.array(mask)) > 0
