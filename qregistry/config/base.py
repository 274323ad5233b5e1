"""The base of every method: its options, and the decision that it makes for each layer."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import PrivateAttr

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError, error_context, unknown_choice
from qregistry.base.options import Listed, Lower, Options, spelled
from qregistry.base.registry import Registry, fold
from qregistry.formats.base import WeightFormat
from qregistry.layers.linear import LinearMethod, PackedLinearMethod
from qregistry.naming.names import ORDINARY, Kind, Layer, classify, in_language_model
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import NVFP4, CacheScheme, CacheType, Scheme, Shape

from .blocks import ALIASES, EXTRA_KEYS, SKIP_KEYS, Block, method_name, preset_names, read_block

UNCLASSIFIED = "not classified"
DENSE, EXPERTS = "dense layers", "experts"  # keys of `QuantConfig.schemes`


@dataclass(frozen=True)
class Resolution:
    """How `resolve` came to a config.

    Attributes:
        stored: The checkpoint's block.
        asked: The flag's block.
        overruled: The part of `asked` that does not apply, because the checkpoint says otherwise.
        additions: The part of `asked` that applies beside stored weights: rules and a cache type.
        language_model_only: The stored block lay under `text_config`.
        warnings: What the user should hear of all this.
    """

    source: Literal["checkpoint", "flag"] = "flag"
    stored: Block | None = None
    asked: Block | None = None
    overruled: Block | None = None
    additions: Block = field(default_factory=dict)
    language_model_only: bool = False
    dynamic_load_weight: bool = False
    warnings: tuple[str, ...] = ()


class Decision(NamedTuple):
    """A layer's scheme (None for float), why, and the config that gave it."""

    scheme: Scheme | None
    reason: str
    owner: "QuantConfig | None" = None

    @property
    def is_skip(self) -> bool:
        return self.reason.startswith("skip ")

    @property
    def by_own_layers(self) -> bool:
        return self.owner is not None and self.owner.makes_own_layers


class QuantConfig(Options):
    """A quantization method. Subclasses declare options as fields and define `scheme`.

    Attributes:
        is_quantized: The weights arrive quantized, or later (`dynamic_load_weight`).
        skip: Patterns of layers that stay float.
        rules: Patterns, each with `skip` or another method. The first match wins.
        kv_cache_quant_type, is_channel_wise, has_zero_point: The KV cache, in FastDeploy's terms.
        dynamic_fp4_inputs: Stored NVFP4 weights without an input scale still quantize inputs.
        runtime: Policies that travel with a checkpoint.
    """

    quantization: str | None = None
    quant_method: str | None = None
    is_quantized: bool = False
    skip: Annotated[list[str], Listed] = spelled([], *SKIP_KEYS)
    rules: dict[str, Any] = {}
    kv_cache_quant_type: Annotated[CacheType | None, Lower] = None
    is_channel_wise: bool = False
    has_zero_point: bool = False
    dynamic_fp4_inputs: bool = False
    runtime: Any = None

    _block: dict[str, Any] = PrivateAttr(default_factory=dict)
    _resolution: Resolution | None = None
    _additions: "QuantConfig | None" = None

    # What a method defines

    def scheme(self, layer: Layer) -> Scheme | None:
        """The scheme of a layer that no rule has claimed, or None to leave it float."""
        delegate = self.delegate(layer)
        return delegate.scheme(layer) if delegate else self.default_scheme(bool(layer.stored))

    def default_scheme(self, stored: bool) -> Scheme | None:
        """The scheme, where nothing is known of a layer but whether it is stored quantized."""
        return None

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        """What the block alone says: a scheme for `DENSE`, `EXPERTS` and any layers it lists."""
        return dict.fromkeys((DENSE, EXPERTS), self.default_scheme(stored))

    def delegate(self, layer: Layer) -> "QuantConfig | None":
        """The method that this one hands a layer to, with its own `skip` and `rules`."""
        return None

    def delegates(self) -> list["QuantConfig"]:
        """Every method that `delegate` may give."""
        return []

    def formats(self) -> tuple[WeightFormat, ...]:
        """The forms in which a checkpoint may hold this method's weights."""
        return ()

    def covers(self, layer: Layer) -> bool:
        """Whether the method applies to a layer without a rule that names it."""
        return layer.kind in ORDINARY

    def is_cache_only(self) -> bool:
        """Whether the block, its rules aside, says nothing of weights."""
        return False

    def warning_without_experts(self) -> str | None:
        """What a user should hear if the model turns out to have no experts."""
        return None

    def skip_patterns(self) -> list[str]:
        return self.skip

    def cache_scheme(self) -> CacheScheme | None:
        """The cache that this block itself names."""
        if self.kv_cache_quant_type is None:
            return None
        return CacheScheme.of(self.kv_cache_quant_type, self.is_channel_wise, self.has_zero_point)

    # Making one

    @classmethod
    def from_config(cls, config: Block) -> Self:
        """Validate a block of options. Unknown keys are kept and have no effect."""
        with error_context(METHODS.name_of(cls) or "quantization"):
            self = cls.parse(config)
            self._block = copy.deepcopy(dict(config))
            _ = self._rules, self._skips, self.kv_cache  # fail now, not at the first layer
        return self

    def resolved(self, resolution: Resolution, **fields: object) -> Self:
        """A read-only copy that carries its resolution, with these fields settled."""
        result = self.model_copy(update=fields)
        result._block = self._options() | fields
        result._resolution = resolution
        additions = resolution.additions
        result._additions = QuantConfig.from_config(additions) if additions else None
        return result

    def __setattr__(self, name: str, value: object) -> None:
        if name in type(self).model_fields and self._resolution:
            raise QuantizationError(f"a resolved config is read-only; pass {name} to resolve")
        super().__setattr__(name, value)

    # What callers use

    def name(self) -> str:
        return METHODS.name_of(type(self)) or type(self).__name__

    @property
    def resolution(self) -> Resolution:
        return self._resolution or Resolution()

    @property
    def source(self) -> Literal["checkpoint", "flag"]:
        return self.resolution.source

    @property
    def expects_stored_weights(self) -> bool:
        return self.is_quantized and not self.resolution.dynamic_load_weight

    @cached_property
    def makes_own_layers(self) -> bool:
        """A plugin that overrides `get_quant_method` is handed float layers after loading."""
        return type(self).get_quant_method is not QuantConfig.get_quant_method

    @property
    def promises_scales(self) -> bool:
        """A checkpoint's `quant_method` block describes stored weights, never ones to quantize."""
        in_hub_dialect = self.source == "checkpoint" and self.quantization is None
        return in_hub_dialect and not self.resolution.dynamic_load_weight

    @property
    def kv_cache(self) -> CacheScheme | None:
        """The model has one cache type, whichever of the methods within this one names it."""
        named = {config.cache_scheme() for config in self.nested()} - {None}
        if len(named) > 1:
            raise QuantizationError(
                f"a model has one KV cache type, not {' and '.join(sorted(map(str, named)))}"
            )
        if named:
            return named.pop()
        return self._additions.kv_cache if self._additions else None

    def nested(self) -> Iterator["QuantConfig"]:
        """This config, and those of its rules and delegates at any depth."""
        yield self
        for inner in (*self._rules.values.values(), *self.delegates()):
            if inner is not None:
                yield from inner.nested()

    def to_dict(self) -> dict[str, Any]:
        """The block that this config was made from, with `is_quantized` settled."""
        named = {} if self.quant_method or self.promises_scales else {"quantization": self.name()}
        return self._options() | named | {"is_quantized": self.is_quantized}

    def with_defaults(self, defaults: Block) -> dict[str, object]:
        """Its block, with these options wherever it or the methods in it leave them open."""
        block = {key: value for key, value in self.to_dict().items() if key != "is_quantized"}
        fields = type(self).model_fields.keys()
        open_keys = fields - self.model_fields_set
        if "symmetric" not in fields:  # only integer grids have a free group size
            open_keys.discard("group_size")
        block |= {key: value for key, value in defaults.items() if key in open_keys}
        inner = {key: value for key, value in defaults.items() if key != "skip"}
        for key, value in block.items():
            if key.endswith("_quant_type") and isinstance(value, dict):
                block[key] = build_config(value).with_defaults(inner)
        rules = self._rules.values.items()
        block["rules"] = {p: rule.with_defaults(inner) if rule else "skip" for p, rule in rules}
        return block

    def scheme_for(
        self, name: str, shape: Shape | None = None, kind: Kind | None = None
    ) -> Scheme | None:
        """A layer's scheme, or None if it stays float. `shape` is (outputs, inputs)."""
        if kind not in (None, *get_args(Kind)):
            raise unknown_choice("layer kind", kind, get_args(Kind))
        return self.decide(Layer(name, kind or classify(name, "linear"), shape, None)).scheme

    def get_quant_method(self, layer: Any, prefix: str = "") -> LinearMethod | None:
        """The method for a framework's layer that is named `prefix`, or None if it stays float."""
        backend = backend_of(layer)
        slot = backend.slot(layer, prefix)
        if slot is None:
            return None
        scheme, _, owner = self.decide(slot.layers()[0])
        if owner is not None and owner is not self and owner.makes_own_layers:
            return owner.get_quant_method(layer, prefix)
        return PackedLinearMethod(scheme, backend) if scheme else None

    def decide(self, layer: Layer) -> Decision:
        """What happens to a layer. The checkpoint speaks first, then the flag's rules."""
        if layer.stored is None:
            layer = replace(layer, stored=self.expects_stored_weights and self.expects(layer))
        if layer.stored:
            return self._as_stored(layer)
        if self._additions and (by_flag := self._additions._by_rule(layer)):
            return by_flag
        if self.promises_scales:
            return Decision(None, "stored in float")
        return self._by_rule(layer) or self._by_default(layer)

    def decide_tied(self, layers: Sequence[Layer]) -> Decision:
        """What happens to a weight that these layers share. A rule on any is for all."""
        decisions = {layer.name: self.decide(layer) for layer in layers}
        asked = {
            name: each
            for name, each in decisions.items()
            if each.scheme or each.by_own_layers or (each.is_skip and self.names(name))
        }
        if len({each.scheme for each in asked.values()}) > 1:
            found = "; ".join(
                f"{n}: {d.scheme or 'float'}, by {d.reason}" for n, d in asked.items()
            )
            raise QuantizationError(
                f"{' and '.join(asked)} share one weight, but rules treat them differently "
                f"({found}). Keep one of the rules, which then holds for both"
            )
        return next(iter((asked or decisions).values()))

    def names(self, name: str) -> bool:
        """Whether the first pattern of some list that matches a layer singles it out."""
        lists = [rules for each in self.nested() for rules in (each._skips, each._rules)]
        if any((pattern := rules.match(name)) and rules.names(pattern, name) for rules in lists):
            return True
        return self._additions is not None and self._additions.names(name)

    def expects(self, layer: Layer) -> bool:
        """Whether the block, read without the tensors, says that a layer is quantized."""
        return (self._by_rule(layer) or self._by_default(layer)).scheme is not None

    def unused_rules(self, names: list[str]) -> list[str]:
        """The user's patterns that match none of these layers."""
        users = self if self.source == "flag" else self._additions
        if users is None:
            return []
        lists = [rules for each in users.nested() for rules in (each._skips, each._rules)]
        return list(dict.fromkeys(pattern for rules in lists for pattern in rules.unused(names)))

    def all_rules(self) -> list[tuple[str, str]]:
        """Each pattern with its effect, in order of priority."""
        found = [(pattern, "skip") for pattern in self._skips.values]
        found += [(p, inner.name() if inner else "skip") for p, inner in self._rules.values.items()]
        for other in filter(None, (*self.delegates(), self._additions)):
            found += other.all_rules()
        return found

    def _options(self) -> dict[str, Any]:
        return copy.deepcopy(self._block) or self.model_dump(exclude_unset=True)

    def _as_stored(self, layer: Layer) -> Decision:
        scheme, _, owner = self._by_rule(layer) or Decision(self.scheme(layer), "", self)
        if self.dynamic_fp4_inputs and scheme and scheme.weight == NVFP4 and not scheme.input:
            scheme = replace(scheme, input=NVFP4)
        return Decision(scheme, f"stored as {(owner or self).name()}", owner)

    def _by_rule(self, layer: Layer) -> Decision | None:
        if not layer.stored and (pattern := self._skips.match(layer.name)):
            return Decision(None, f"skip {pattern}")
        if not (pattern := self._rules.match(layer.name)):
            delegate = self.delegate(layer)
            return delegate._by_rule(layer) if delegate else None
        if (config := self._rules.values[pattern]) is None:
            return Decision(None, f"skip {pattern}")
        if layer.kind not in ORDINARY and not self._rules.names(pattern, layer.name):
            return None
        scheme, _, owner = config._by_rule(layer) or config._by_method(layer)
        return Decision(scheme, f"rule {pattern}", owner)

    def _by_default(self, layer: Layer) -> Decision:
        if self.resolution.language_model_only and not in_language_model(layer.name):
            return Decision(None, "outside the language model")
        if not self.covers(layer):
            return Decision(None, UNCLASSIFIED if layer.kind == "unknown" else layer.kind)
        return self._by_method(layer)

    def _by_method(self, layer: Layer) -> Decision:
        delegate = self.delegate(layer)
        if delegate and (decision := delegate._by_method(layer)).by_own_layers:
            return decision
        return Decision(self.scheme(layer), self.name(), self)

    @cached_property
    def _skips(self) -> Rules[None]:
        return Rules(dict.fromkeys(self.skip_patterns()))

    @cached_property
    def _rules(self) -> "Rules[QuantConfig | None]":
        values = {}
        for pattern, value in self.rules.items():
            with error_context(f"rule {pattern!r}"):
                values[pattern] = rule_config(value)
        return Rules(values)


METHODS: Registry[type[QuantConfig]] = Registry(
    "quantization method", "qregistry.methods", QuantConfig
)


def method_class(block: Block) -> type[QuantConfig]:
    """The config class for a block that a user wrote."""
    if block.keys() <= EXTRA_KEYS and block.keys() & {"rules", "kv_cache_quant_type"}:
        return METHODS.get("mix_quant")
    name = method_name(block, METHODS)
    if "quantization" in block:
        name = ALIASES.get(fold(str(name)), name)
        if name not in METHODS:
            choices = [*METHODS.names(), *ALIASES, *preset_names()]
            raise unknown_choice("quantization method", name, choices)
    return METHODS.get(name)


def build_config(block: Block) -> QuantConfig:
    """The config for a block that a user wrote, in which an unknown key is an error."""
    config = method_class(block).from_config(block)
    with error_context(config.name()):
        config.refuse_unknown()
    return config


def rule_config(value: object) -> QuantConfig | None:
    """The config that a rule's value stands for; None for `skip`."""
    if value is None:
        raise QuantizationError("it has no value; give a method, or skip")
    if isinstance(value, QuantConfig):
        return value
    if isinstance(value, str) and fold(value) in ("skip", "float"):
        return None
    block = read_block(value, METHODS)
    return None if block is None else build_config(block)
