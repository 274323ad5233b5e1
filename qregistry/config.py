"""The base of every method: its options, and the decision that it makes for each layer."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import PrivateAttr

from .backend import backend_of
from .errors import QuantizationError, about, unknown
from .formats.base import Format
from .linear import LinearMethod, PackedLinearMethod
from .names import ORDINARY, Kind, Layer, classify, in_language_model
from .options import Listed, Lower, Options, spelled
from .registry import METHODS
from .rules import Rules
from .scheme import NVFP4, CacheScheme, CacheType, Scheme, Shape

SKIP_KEYS = ("skip", "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
UNCLASSIFIED = "not classified"


class Decision(NamedTuple):
    """A layer's scheme (None for float), why, and the config that gave it."""

    scheme: Scheme | None
    reason: str
    owner: "QuantConfig | None" = None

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
    _source: Literal["checkpoint", "flag"] = "flag"
    _nested: bool = False  # the block lay under text_config
    _dynamic: bool = False
    _flag: "QuantConfig | None" = None  # its rules and cache apply where the checkpoint is silent

    # What a method defines

    def scheme(self, layer: Layer) -> Scheme | None:
        """The scheme of a layer that no rule has claimed, or None to leave it float."""
        delegate = self.delegate(layer)
        return delegate.scheme(layer) if delegate else None

    def delegate(self, layer: Layer) -> "QuantConfig | None":
        """The method that this one hands a layer to, with its own `skip` and `rules`."""
        return None

    def delegates(self) -> list["QuantConfig"]:
        """Every method that `delegate` may give."""
        return []

    def formats(self) -> tuple[Format, ...]:
        """The forms in which a checkpoint may hold this method's weights."""
        return ()

    def covers(self, layer: Layer) -> bool:
        """Whether the method applies to a layer without a rule that names it."""
        return layer.kind in ORDINARY

    def targets(self) -> dict[str, Scheme | None]:
        """Patterns to which the block itself gives a scheme, for `explain`."""
        return {}

    def skip_patterns(self) -> list[str]:
        return self.skip

    def cache_scheme(self) -> CacheScheme | None:
        kind: Any = self.kv_cache_quant_type
        if kind and self.has_zero_point and not kind.endswith("_zp"):
            kind += "_zp"
            if kind not in get_args(CacheType):
                raise QuantizationError(f"a {self.kv_cache_quant_type} cache has no zero point")
        return kind and CacheScheme(kind, self.is_channel_wise or kind == "int4_zp")

    # What callers use

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Validate a block of options. Unknown keys are kept and have no effect."""
        with about(METHODS.name_of(cls) or "quantization"):
            self = cls.parse(config)
            self._block = copy.deepcopy(dict(config))
            _ = self._rules, self._skips, self.kv_cache  # fail now, not at the first layer
        return self

    @staticmethod
    def get_from_keys(config: Mapping[str, Any], keys: list[str]) -> Any:
        for key in keys:
            if key in config:
                return config[key]
        raise QuantizationError(f"the quantization config has none of {', '.join(keys)}")

    def name(self) -> str:
        return METHODS.name_of(type(self)) or type(self).__name__

    @property
    def source(self) -> Literal["checkpoint", "flag"]:
        return self._source

    @property
    def dynamic_load_weight(self) -> bool:
        return self._dynamic

    @property
    def promises_scales(self) -> bool:
        """A checkpoint's `quant_method` block describes stored weights, never ones to quantize."""
        return self._source == "checkpoint" and self.quantization is None and not self._dynamic

    @property
    def kv_cache(self) -> CacheScheme | None:
        """The model has one cache type, whichever of the methods within this one names it."""
        named = {config.cache_scheme() for config in self.nested()} - {None}
        if len(named) > 1:
            raise QuantizationError(
                f"a model has one KV cache type, not {' and '.join(sorted(map(str, named)))}"
            )
        return named.pop() if named else self._flag and self._flag.kv_cache

    def nested(self) -> Iterator["QuantConfig"]:
        """This config, and those of its rules and delegates at any depth."""
        yield self
        for inner in (*self._rules.values.values(), *self.delegates()):
            if inner is not None:
                yield from inner.nested()

    def to_dict(self) -> dict[str, Any]:
        """The block that this config was made from, with `is_quantized` settled."""
        block = copy.deepcopy(self._block) or self.model_dump(exclude_unset=True)
        named = {} if self.quant_method or self.promises_scales else {"quantization": self.name()}
        return block | named | {"is_quantized": self.is_quantized}

    def scheme_for(
        self, name: str, shape: Shape | None = None, kind: Kind | None = None
    ) -> Scheme | None:
        """A layer's scheme, or None if it stays float. `shape` is (outputs, inputs)."""
        if kind not in (None, *get_args(Kind)):
            raise unknown("layer kind", kind, get_args(Kind))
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

    @property
    def makes_own_layers(self) -> bool:
        """A plugin that overrides `get_quant_method` is handed float layers after loading."""
        return type(self).get_quant_method is not QuantConfig.get_quant_method

    def decide(self, layer: Layer) -> Decision:
        """What happens to a layer. The checkpoint speaks first, then the flag's rules."""
        if layer.stored is None:
            stored = self.is_quantized and not self._dynamic and self.expects(layer)
            layer = replace(layer, stored=stored)
        if layer.stored:
            own = self._by_rule(layer) or Decision(self.scheme(layer), "", self)
            scheme = own.scheme
            if self.dynamic_fp4_inputs and scheme and scheme.weight == NVFP4 and not scheme.input:
                own = own._replace(scheme=replace(scheme, input=NVFP4))
            return own._replace(reason=f"stored as {(own.owner or self).name()}")
        by_flag = self._flag and self._flag._by_rule(layer)
        if by_flag or self.promises_scales:
            return by_flag or Decision(None, "stored in float")
        return self._by_rule(layer) or self._by_default(layer)

    def expects(self, layer: Layer) -> bool:
        """Whether the block, read without the tensors, says that a layer is quantized."""
        return (self._by_rule(layer) or self._by_default(layer)).scheme is not None

    def unused_rules(self, names: list[str]) -> list[str]:
        """The user's patterns that match none of these layers."""
        config = self if self._source == "flag" else self._flag
        if config is None:
            return []
        lists = [rules for each in config.nested() for rules in (each._skips, each._rules)]
        return list(dict.fromkeys(pattern for rules in lists for pattern in rules.unused(names)))

    def all_rules(self) -> list[tuple[str, str]]:
        """Each pattern with its effect, in order of priority."""
        own = [(pattern, "skip") for pattern in self._skips.values]
        own += [(p, c.name() if c else "skip") for p, c in self._rules.values.items()]
        others = [*self.delegates(), self._flag] if self._flag else self.delegates()
        return own + [rule for other in others for rule in other.all_rules()]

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
        if self._nested and not in_language_model(layer.name):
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
        from .flags import rule_config  # rules hold flags, and flags build configs

        values = {}
        for pattern, spec in self.rules.items():
            with about(f"rule {pattern!r}"):
                values[pattern] = rule_config(spec)
        return Rules(values)


QuantConfigBase = QuantConfig
