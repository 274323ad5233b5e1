"""What happens to each matrix of a checkpoint, decided from headers alone.

`explain`, `load` and file-to-file `quantize` all follow this one plan, so they agree.
"""

import copy
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from qregistry.base.arrays import FLOATS
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.base.options import tidy
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.headers import FP8_TYPES
from qregistry.checkpoint.modules import StoredModule, group_modules, has_paddle_layout
from qregistry.checkpoint.signatures import quantized_suffixes
from qregistry.config.base import Decision, QuantConfig
from qregistry.config.blocks import flatten
from qregistry.formats.base import FP8, WeightFormat
from qregistry.formats.gptq import ACTIVATION_SCALES
from qregistry.formats.unscaled import UNSCALED, UnscaledFP8
from qregistry.naming.classes import OWN_FORWARD, holds_only_floats, is_among, model_types
from qregistry.naming.families import ACTIVATION_READERS, ACTIVATIONS, family_of
from qregistry.naming.names import ORDINARY, Kind, Layer, classify, fused_name, text_expert_count
from qregistry.numerics.scheme import Scheme, Shape

from .cache_scales import CacheScales, take_cache_scales
from .consistency import check_nested, check_promised, check_together
from .many_axes import dequantized_tensors
from .ties import find_tied_head, hold_the_same
from .weights import PlannedWeight

_SCALE = re.compile(r"(weight|input|proj)_scale|^scale(s|_weight|_inv)?$")
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.\d+")
# Models have scales of their own too, such as `logit_scale`.
_OF_QUANTIZERS = re.compile(r"(weight|input|output|act|q|prob)\w*_(scale|zero_point)")


class Plan:
    """Building one checks every header against the config, before anything large is read.

    Attributes:
        modules: All tensors but the KV scales, by module.
        entries: The modules that are matrices.
        dequantized: Quantized tensors that are no matrix and no known stack, such as convolutions.
            `checkpoint` and `modules` show them as float ones. For each, the tensors in the files.
    """

    def __init__(self, checkpoint: Checkpoint, config: QuantConfig | None) -> None:
        if checkpoint.is_pipeline:
            raise QuantizationError(
                f"{checkpoint.folder} is a pipeline; pass one of its models, such as transformer/"
            )
        self.checkpoint = checkpoint
        self.config = config
        self._checked: dict[tuple, tuple[WeightFormat, Scheme, Shape]] = {}
        self._text_experts = text_expert_count(checkpoint.setting)
        self.modules = group_modules(checkpoint)
        self.dequantized = self._dequantize_many_axes()
        found = checkpoint.quantization_block()
        block = tidy(flatten(found.block)) if found else {}
        asked = config.kv_cache if config else None
        self.cache, self._cache_headers = take_cache_scales(self.modules, asked, block)
        _move_activation_scales(self.modules)
        self.paddle_layout = has_paddle_layout(checkpoint)
        self.entries: dict[str, PlannedWeight] = {}
        self._quantized_suffixes = quantized_suffixes()
        self._paddle_layers = family_of(checkpoint.config).paddle_layers
        for name, module in self.modules.items():
            try:
                self._add(name, module)
            except QuantizationError as error:
                raise QuantizationError(f"{name}: {error}") from error.__cause__
        self._tie_head()
        self._mark_held_in_float()
        if config and config.promises_scales and (self.has_codes or not self.dequantized):
            check_promised(self.entries, config)
        check_nested(self.entries, self.modules)
        check_together(self.entries, checkpoint)

    @property
    def is_float(self) -> bool:
        """Whether a model library can load the checkpoint by itself."""
        return self.config is None and not self.has_codes

    @property
    def has_codes(self) -> bool:
        """Whether any matrix is stored quantized."""
        return any(each.format for each in self.entries.values())

    @property
    def has_cache_scales(self) -> bool:
        return bool(self._cache_headers)

    @cached_property
    def cache_scales(self) -> dict[str, CacheScales]:
        """The stored KV scales of each attention module."""
        return {name: found.read(name, self.cache) for name, found in self._cache_headers.items()}

    def unused_rules(self) -> list[str]:
        return self.config.unused_rules(list(self.entries)) if self.config and self.entries else []

    def _dequantize_many_axes(self) -> dict[str, list[str]]:
        found = list(dequantized_tensors(self.modules, self._stored, self.checkpoint.dtype))
        if found:
            stored = {name for header in found for name in header.stored}
            kept = {n: header for n, header in self.checkpoint.tensors.items() if n not in stored}
            self.checkpoint = copy.copy(self.checkpoint)
            self.checkpoint.tensors = kept | {header.name: header for header in found}
            self.modules = group_modules(self.checkpoint)
        return {header.name: header.stored for header in found}

    def _mark_held_in_float(self) -> None:
        """Where a model cannot pack, by what is known of its class. `Matcher` asks the model."""
        types = model_types(self.checkpoint.config)
        stacks: dict[str, set[str | None]] = defaultdict(set)
        for name, planned in self.entries.items():
            if planned.layer.is_expert:
                element = planned.scheme.weight.element if planned.scheme else None
                stacks[_stack_of(name)].add(element)
        mixed = {stack for stack, elements in stacks.items() if len(elements) > 1}
        for name, planned in self.entries.items():
            if planned.layer.is_expert:
                is_float = bool(mixed and planned.format) and _stack_of(name) in mixed
            else:
                is_float = holds_only_floats(planned.layer, types, has_experts=bool(stacks))
            if not (is_float and planned.scheme):
                continue
            reason = f"{planned.decision.reason}, but its module holds only floats"
            decision = planned.decision._replace(reason=reason)
            is_linear = planned.layer.kind == "linear" and not planned.format
            if is_linear and is_among(planned.layer, OWN_FORWARD, types):
                decision = Decision(None, reason)  # in files too, so that every route agrees
            self.entries[name] = replace(planned, decision=decision, held_in_float=True)

    def _add(self, name: str, module: StoredModule) -> None:
        tensors = module.tensors
        if self._holds_codes(module):
            self.entries[name] = self._stored(name, module)
        elif module.weight_shape and 0 not in module.weight_shape:
            if idle := [suffix for suffix in tensors if _OF_QUANTIZERS.fullmatch(suffix)]:
                raise QuantizationError(
                    f"its weight is float, so its {abbreviate(idle)} has no meaning"
                )
            has_bias = "bias" in tensors and len(tensors["bias"].shape) == 1
            kind = self._kind(name, "linear" if has_bias else "unknown")
            if has_bias and kind == "embedding":
                kind = "linear"
            lies_as_in_torch = module.stacked or name.rpartition(".")[2] in self._paddle_layers
            if self.paddle_layout and kind != "embedding" and not lies_as_in_torch:
                module.transposed = kind != "head" or not self._is_table(module)
            self.entries[name] = self._float(Layer(name, kind, module.weight_shape), module)

    def _holds_codes(self, module: StoredModule) -> bool:
        """FP8 is a float type like any other, unless scales go with it or are promised."""
        tensors = module.tensors
        if not self._quantized_suffixes.isdisjoint(tensors):
            return True
        fp8 = [header for header in tensors.values() if header.dtype in FP8_TYPES]
        if any(len(header.shape) > 1 for header in fp8):
            is_promised = self.config is not None and self.config.expects_stored_weights
            return is_promised or any(_SCALE.search(suffix) for suffix in tensors)
        return "weight" in tensors and tensors["weight"].wide_dtype not in (*FLOATS, "float64")

    def _float(self, layer: Layer, module: StoredModule) -> PlannedWeight:
        decision = self.config.decide(layer) if self.config else Decision(None, "nothing asked for")
        dtype = module.tensors["weight"].dtype
        if dtype == FP8 and not self.config and layer.kind in ORDINARY and not module.transposed:
            decision = Decision(UNSCALED, "stored as FP8 without scales")
            return PlannedWeight(replace(layer, stored=True), module, decision, UnscaledFP8())
        return PlannedWeight(layer, module, _settled(decision, module))

    def _stored(self, name: str, module: StoredModule) -> PlannedWeight:
        layer = Layer(name, self._kind(name, "linear"), stored=True)
        if layer.kind == "embedding" and self.config and not self.config.decide(layer).scheme:
            layer = replace(layer, kind="linear")  # such as `embedding_hidden_mapping_in`
        tensors = module.tensors
        decision = self.config and self.config.decide(layer)
        if not decision or not decision.scheme or not decision.owner:
            held = abbreviate(f"{suffix} ({header.dtype})" for suffix, header in tensors.items())
            raise QuantizationError(
                f"it holds {held}, but config.json's quantization_config does not cover it"
            )
        # Thousands of experts look alike, and need checking only once.
        headers = tuple((suffix, header.dtype, header.shape) for suffix, header in tensors.items())
        key = id(decision.owner), decision.scheme, headers, layer.leaf if layer.is_expert else name
        if (found := self._checked.get(key)) is None:
            found = self._checked[key] = _recognize(decision.owner, decision.scheme, module)
        format, scheme, shape = found
        layer = Layer(name, layer.kind, shape, stored=True)
        return PlannedWeight(layer, module, decision._replace(scheme=scheme), format)

    def _kind(self, name: str, default: Kind) -> Kind:
        kind = classify(name, default)
        if kind == "expert" and self._text_experts:
            number = name.partition("experts.")[2].partition(".")[0]
            if number.isdecimal() and int(number) >= self._text_experts:
                return "image_expert"
        return kind

    def _is_table(self, module: StoredModule) -> bool:
        """paddleformers keeps its head as [vocabulary, hidden]; other Paddle heads are Linear."""
        return module.tensors["weight"].shape[0] == self.checkpoint.setting("vocab_size")

    def _tie_head(self) -> None:
        """Give a tied head and its table one decision, and the head the table's tensors."""
        found = find_tied_head(self.entries, self.checkpoint, self.config)
        if found is None:
            return
        table, head = found
        duplicate = self.entries.get(head.name)
        if self.config and not table.format:
            is_asked = table.scheme or self.config.decide(head).scheme
            if is_asked and duplicate and not hold_the_same(table, duplicate):
                return
            decision = self.config.decide_tied([table.layer, head])
            if decision.by_own_layers:
                return
            table = replace(table, decision=_settled(decision, table.module))
        if table.scheme:
            own = self.modules.get(head.name, StoredModule()).tensors
            bias = {"bias": own["bias"]} if "bias" in own else {}
            module = replace(table.module, tensors=table.module.tensors | bias)
            layer = replace(head, stored=table.layer.stored)
            self.entries[table.name] = table
            self.entries[head.name] = replace(table, layer=layer, module=module, tied_to=table.name)
        elif duplicate:
            self.entries[head.name] = replace(duplicate, tied_to=table.name)


def _settled(decision: Decision, module: StoredModule) -> Decision:
    """With the scheme that this float weight gets without calibration."""
    if decision.scheme is None:
        return decision
    dtype = module.tensors["weight"].dtype
    scheme = decision.scheme.for_dtype(dtype if dtype in FLOATS else "float32").dynamic()
    return decision._replace(scheme=scheme)


def _stack_of(expert: str) -> str:
    return _EXPERT_NUMBER.sub("", fused_name(expert))


def _move_activation_scales(modules: dict[str, StoredModule]) -> None:
    """Give AWQ's divisor of an activation's output to the layer that reads that output."""
    for name, module in modules.items():
        parent, _, leaf = name.rpartition(".")
        if leaf not in ACTIVATIONS or module.tensors.keys() != {"scales"}:
            continue
        siblings = [modules.get(f"{parent}.{reader}") for reader in ACTIVATION_READERS]
        readers = [each for each in siblings if each and "qweight" in each.tensors]
        if len(readers) != 1:
            raise QuantizationError(f"no quantized layer follows {name}, to take its scales")
        readers[0].tensors[ACTIVATION_SCALES] = module.tensors.pop("scales")


def _recognize(
    config: QuantConfig, stated: Scheme, module: StoredModule
) -> tuple[WeightFormat, Scheme, Shape]:
    for format in config.formats():
        if format.recognizes(module.tensors, stated):
            scheme, shape = format.inspect(module.tensors, stated)
            format.check(module.tensors, scheme, shape)
            return format, scheme, shape
    raise QuantizationError(f"{abbreviate(module.tensors)} is no known way to store {stated}")
