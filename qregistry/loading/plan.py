"""What happens to each matrix of a checkpoint, decided from headers alone.

`explain`, `load` and file-to-file `quantize` all follow this one plan, so they agree.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qregistry.base.arrays import FLOATS, Array
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.base.options import tidy
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.modules import StoredModule, group_modules, has_paddle_layout
from qregistry.config.base import Decision, QuantConfig
from qregistry.config.blocks import flatten
from qregistry.formats.base import WeightFormat
from qregistry.formats.gptq import ACTIVATION_SCALES
from qregistry.kernels.quantizing import loops_for
from qregistry.layout import Layout
from qregistry.naming.names import Kind, Layer, classify, without_numbers
from qregistry.numerics.quantizers import quantize_stack, quantize_weight
from qregistry.numerics.scheme import CacheScheme, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .cache_scales import CacheScales, take_cache_scales
from .scales import check_scales

# Suffixes that belong to a quantized layer, in any format.
_QUANTIZED = {
    *("quant_weight", "qweight", "qzeros", "weight_packed", "blocks", "pre_quant_scale"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_zero_point", "input_scale", "input_global_scale", "activation_scale"),
}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_ACTIVATION = re.compile(r"\.(act|act_fn|activation_fn|gelu_impl)$")
_AFTER_ACTIVATION = ("dense_4h_to_h", "down_proj", "c_proj", "fc_out", "fc2")


@dataclass(frozen=True)
class PlannedWeight:
    """One matrix. `format` is set if it is stored quantized; `scheme` is None if it stays float."""

    layer: Layer
    module: StoredModule
    decision: Decision
    format: WeightFormat | None = None

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def shape(self) -> Shape:
        assert self.layer.shape is not None
        return self.layer.shape

    @property
    def scheme(self) -> Scheme | None:
        return self.decision.scheme

    @property
    def layout(self) -> Layout | None:
        return Layout.plan(self.scheme, self.shape) if self.scheme else None

    def weight(self, place: Callable[[np.ndarray], Array] = np.asarray) -> QuantizedWeight:
        """Read or quantize it. `place` moves arrays to the device that is to do the work."""
        assert self.scheme is not None
        with error_context(self.name):
            if self.format is None:
                floats = place(self.module.read_weight())
                return quantize_weight(floats, self.scheme, loops=loops_for(floats))
            weight = self.format.read(self.module.tensors, self.scheme, self.shape)
            check_scales(weight, self.layer)
            return weight.map(place).validate()


def read_weights(
    entries: Sequence[PlannedWeight], place: Callable[[np.ndarray], Array]
) -> list[QuantizedWeight]:
    """Each entry's `weight`. Float ones of one scheme are quantized in one batch."""
    first, *others = entries
    alike = all(entry.format is None and entry.scheme == first.scheme for entry in entries)
    if others and alike and first.scheme:
        with suppress(QuantizationError):  # raised again below, with the name of the one at fault
            floats = [place(entry.module.read_weight()) for entry in entries]
            return quantize_stack(floats, first.scheme, loops_for(floats[0]))
    return [entry.weight(place) for entry in entries]


class Plan:
    """Building one checks every header against the config, before anything large is read.

    Attributes:
        modules: All tensors but the KV scales, by module.
        entries: The modules that are matrices.
    """

    def __init__(self, checkpoint: Checkpoint, config: QuantConfig | None) -> None:
        if checkpoint.is_pipeline:
            raise QuantizationError(
                f"{checkpoint.folder} is a pipeline; pass one of its models, such as transformer/"
            )
        self.checkpoint, self.config = checkpoint, config
        self.modules = group_modules(checkpoint)
        self.cache: CacheScheme | None
        asked, found = config.kv_cache if config else None, checkpoint.quantization_block()
        stated = any("kv_cache" in key for key in tidy(flatten(found.block))) if found else False
        self.cache, self._cache_headers = take_cache_scales(self.modules, asked, stated)
        _move_activation_scales(self.modules)
        self.paddle_layout = has_paddle_layout(checkpoint)
        self.entries: dict[str, PlannedWeight] = {}
        self._checked: dict[tuple, tuple[WeightFormat, Scheme, Shape]] = {}
        for name, module in self.modules.items():
            try:
                self._add(name, module)
            except QuantizationError as error:
                raise QuantizationError(f"{name}: {error}") from error.__cause__
        self._add_tied_head()
        if config and config.promises_scales:
            self._check_promise(config)
        self._check_nested()
        self._check_together()

    @property
    def has_cache_scales(self) -> bool:
        return bool(self._cache_headers)

    @cached_property
    def cache_scales(self) -> dict[str, CacheScales]:
        """The stored KV scales of each attention module."""
        return {name: found.read(name, self.cache) for name, found in self._cache_headers.items()}

    def unused_rules(self) -> list[str]:
        return self.config.unused_rules(list(self.entries)) if self.config and self.entries else []

    def _add(self, name: str, module: StoredModule) -> None:
        tensors, weight = module.tensors, module.tensors.get("weight")
        is_float = weight is None or weight.dtype in (*FLOATS, "float64")
        if not is_float or not _QUANTIZED.isdisjoint(tensors):
            self.entries[name] = self._stored(
                Layer(name, self._kind(name, "linear"), None, True), module
            )
        elif module.weight_shape and 0 not in module.weight_shape:
            if idle := [suffix for suffix in tensors if suffix.endswith(("_scale", "_zero_point"))]:
                raise QuantizationError(
                    f"its weight is float, so its {abbreviate(idle)} has no meaning"
                )
            has_bias = "bias" in tensors and len(tensors["bias"].shape) == 1
            kind = self._kind(name, "linear" if has_bias else "unknown")
            if has_bias and kind == "embedding":
                kind = "linear"
            if self.paddle_layout and kind != "embedding":
                module.transposed = kind != "head" or not self._is_table(module)
            self.entries[name] = self._float(Layer(name, kind, module.weight_shape), module)

    def _float(self, layer: Layer, module: StoredModule) -> PlannedWeight:
        decision = self.config.decide(layer) if self.config else Decision(None, "nothing asked for")
        if decision.scheme:
            dtype = module.tensors["weight"].dtype
            scheme = decision.scheme.for_dtype(dtype if dtype in FLOATS else "float32").dynamic()
            decision = decision._replace(scheme=scheme)
        return PlannedWeight(layer, module, decision)

    def _stored(self, layer: Layer, module: StoredModule) -> PlannedWeight:
        tensors = module.tensors
        decision = self.config and self.config.decide(layer)
        if not decision or not decision.scheme or not decision.owner:
            found = abbreviate(f"{suffix} ({header.dtype})" for suffix, header in tensors.items())
            raise QuantizationError(
                f"it holds {found}, but config.json's quantization_config does not cover it"
            )
        # Thousands of experts look alike, and need checking only once.
        looks = id(decision.owner), decision.scheme, *((s, *h[1:3]) for s, h in tensors.items())
        if looks not in self._checked:
            self._checked[looks] = _recognize(decision.owner, decision.scheme, module)
        form, scheme, shape = self._checked[looks]
        layer = Layer(layer.name, layer.kind, shape, True)
        return PlannedWeight(layer, module, Decision(scheme, *decision[1:]), form)

    def _kind(self, name: str, default: Kind) -> Kind:
        kind, counts = classify(name, default), self.checkpoint.setting("moe_num_experts")
        if kind == "expert" and isinstance(counts, list):  # ERNIE-VL numbers image experts last
            number = name.partition("experts.")[2].partition(".")[0]
            return "image_expert" if number.isdecimal() and int(number) >= counts[0] else kind
        return kind

    def _is_table(self, module: StoredModule) -> bool:
        """paddleformers keeps its head as [vocabulary, hidden]; other Paddle heads are Linear."""
        return module.tensors["weight"].shape[0] == self.checkpoint.setting("vocab_size")

    def _add_tied_head(self) -> None:
        """A tied head is not in the file. A rule that names it gives it a quantized copy."""
        if not self.config or any(entry.layer.kind == "head" for entry in self.entries.values()):
            return
        size = self.checkpoint.setting("vocab_size")
        for entry in self.entries.values():
            if entry.layer.kind == "embedding" and entry.shape[0] == size and not entry.format:
                head = self._float(Layer("lm_head", "head", entry.shape), entry.module)
                if head.scheme and self.checkpoint.setting("tie_word_embeddings") is not False:
                    self.entries["lm_head"] = head
                return

    def _check_nested(self) -> None:
        """A tensor inside a quantized layer, such as a low-rank correction, is part of its sum."""
        for name, module in self.modules.items():
            parent = self.entries.get(name.rpartition(".")[0])
            unused = [h.name for suffix, h in module.tensors.items() if "amax" not in suffix]
            if name and parent and parent.format and unused:
                raise QuantizationError(f"{abbreviate(unused)} has no meaning in {parent.scheme}")

    def _check_together(self) -> None:
        stored: dict[type[WeightFormat], list[PlannedWeight]] = {}
        for entry in self.entries.values():
            if entry.format:
                stored.setdefault(type(entry.format), []).append(entry)
        block: dict[str, object] = {}
        if stored and (found := self.checkpoint.quantization_block()):
            side = self.checkpoint.side_block() or found
            block = flatten(side.block) | flatten(found.block)
        for entries in stored.values():
            assert entries[0].format is not None
            entries[0].format.check_together(
                {e.layer: e.scheme for e in entries if e.scheme}, block
            )

    def _check_promise(self, config: QuantConfig) -> None:
        """Producers pass over odd layers and vision towers without listing them; never these."""
        stored = {without_numbers(name) for name, entry in self.entries.items() if entry.format}
        stacks = {name.partition("*")[0] for name in stored if "*" in name}
        for name, entry in self.entries.items():
            if entry.format or entry.layer.kind not in ("linear", "expert"):
                continue
            like = without_numbers(name)
            usual = entry.layer.leaf in _PROJECTIONS and like.partition("*")[0] in stacks
            if (not stored or like in stored or usual) and config.expects(entry.layer):
                raise QuantizationError(
                    f"{name}: config.json says that it is stored as {config.name()}, but its "
                    f"weight is float and its {_scale_name(config, entry)} is missing. Correct "
                    "quantization_config, or list the layer as ignored there."
                )


def _move_activation_scales(modules: dict[str, StoredModule]) -> None:
    """Give AWQ's divisor of an activation's output to the layer that reads that output."""
    for name, module in modules.items():
        if module.tensors.keys() != {"scales"} or not _ACTIVATION.search(name):
            continue
        parent = name.rpartition(".")[0]
        siblings = [modules.get(f"{parent}.{leaf}") for leaf in _AFTER_ACTIVATION]
        readers = [each for each in siblings if each and "qweight" in each.tensors]
        if len(readers) != 1:
            raise QuantizationError(f"no quantized layer follows {name}, to take its scales")
        readers[0].tensors[ACTIVATION_SCALES] = module.tensors.pop("scales")


def _recognize(
    config: QuantConfig, said: Scheme, module: StoredModule
) -> tuple[WeightFormat, Scheme, Shape]:
    for form in config.formats():
        if form.recognizes(module.tensors, said):
            scheme, shape = form.inspect(module.tensors, said)
            form.check(module.tensors, scheme, shape)
            return form, scheme, shape
    raise QuantizationError(f"{abbreviate(module.tensors)} is no known way to store {said}")


def _scale_name(config: QuantConfig, entry: PlannedWeight) -> str:
    scheme = config.scheme(replace(entry.layer, stored=True))
    for form in config.formats():
        if scheme and form.recognizes(entry.module.tensors, scheme):
            tensors = form.tensors(scheme.for_dtype("float32"), entry.shape)
            return next(stored.names[0] for stored in tensors if stored.field == "scales")
    return "scale"
