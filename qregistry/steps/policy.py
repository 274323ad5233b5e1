"""The rule, and its two spellings: a checkpoint's and a user's override. Both fail closed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..config import QuantConfig
from ..errors import QuantizationError, about, some, unknown
from ..flags import rule_config
from ..names import Layer
from ..resolution import resolve
from ..scheme import Scheme

Mode = Literal["a16", "native"]
Source = Literal["additional_config_disabled", "additional_config", "checkpoint", "none"]

STORED = "diffusion_step_policy"  # the key in quantization_config.runtime
OVERRIDE = "cosmos3_mixed_precision"  # the key in additional_config
_FIXED = {
    "schema_version": 1,
    "type": "first_last_n",
    "index_space": "denoising_loop_iteration",
    "default_mode": "native",
    "overlap": "a16",
}
_WINDOWS = ("first_steps", "last_steps")


@dataclass(frozen=True)
class StepPolicy:
    """How many steps at each end run with 16-bit inputs, and the mode of the reasoner's layers."""

    first_steps: int = 3
    last_steps: int = 3
    reasoner: Mode = "a16"

    def __post_init__(self) -> None:
        for key in _WINDOWS:
            if type(count := getattr(self, key)) is not int or count < 0:
                raise QuantizationError(f"{key} counts steps, from 0 up; it is {count!r:.60}")
        if self.reasoner not in ("a16", "native"):
            raise unknown("reasoner mode", self.reasoner, ("a16", "native"))

    def mode(self, step: int, steps: int) -> Mode:
        """The mode of a loop's iteration, counted from 0."""
        if not 0 <= step < steps:
            raise QuantizationError(f"a loop of {steps} steps, counted from 0, has no step {step}")
        return "native" if self.first_steps <= step < steps - self.last_steps else "a16"

    def to_dict(self) -> dict[str, Any]:
        """As a checkpoint stores it."""
        windows = {key: {"count": getattr(self, key), "mode": "a16"} for key in _WINDOWS}
        return {**_FIXED, "scope": ["transformer"], **windows, "reasoner": self.reasoner}


def resolve_step_policy(
    quantization_config: Any, additional_config: Any = None
) -> tuple[StepPolicy | None, Source]:
    """The policy that applies and where it came from. An override replaces a stored policy.

    Args:
        quantization_config: That block of the denoiser's config.json, or None.
        additional_config: A mapping that may hold an override under `cosmos3_mixed_precision`.
    """
    block = quantization_config if isinstance(quantization_config, Mapping) else {}
    policy, source = requested(block, additional_config)
    if policy and not _may_quantize_inputs(resolve(None, {"quantization_config": block})):
        raise no_eligible_layer()
    return policy, source


def requested(block: Mapping[str, Any], additional_config: Any) -> tuple[StepPolicy | None, Source]:
    """`resolve_step_policy`, whether or not the policy has anything to switch."""
    if additional_config is not None and OVERRIDE in _mapping(
        additional_config, "additional_config"
    ):
        override = _mapping(additional_config[OVERRIDE], OVERRIDE)
        with about(OVERRIDE):
            policy = _read_override(override)
        return policy, "additional_config" if policy else "additional_config_disabled"
    runtime = _mapping(block.get("runtime", {}), "quantization_config.runtime")
    if STORED not in runtime:
        return None, "none"
    stored = _mapping(runtime[STORED], STORED)
    with about(STORED):
        policy = _read_stored(stored)
    return policy, "checkpoint" if policy else "none"


def no_eligible_layer() -> QuantizationError:
    return QuantizationError(
        "a step policy switches the quantization of inputs, but no layer quantizes them. Use a "
        f'method such as fp8 or nvfp4, or additional_config={{"{OVERRIDE}": {{"enabled": False}}}}'
    )


def _read_stored(fields: Mapping[str, Any]) -> StepPolicy | None:
    _check_keys(fields, StepPolicy().to_dict())
    for key, value in _FIXED.items():
        if type(fields[key]) is not type(value) or fields[key] != value:
            raise QuantizationError(f"{key} must be {value!r}, not {fields[key]!r:.60}")
    scope = fields["scope"]
    if not (isinstance(scope, list) and scope and all(isinstance(name, str) for name in scope)):
        raise QuantizationError(f'scope must be a list such as ["transformer"], not {scope!r:.60}')
    for key in _WINDOWS:
        window = _mapping(fields[key], key)
        with about(key):
            _check_keys(window, ("count", "mode"))
            if window["mode"] != "a16":
                raise QuantizationError(f"mode must be 'a16', not {window['mode']!r:.60}")
    first, last = (fields[key]["count"] for key in _WINDOWS)
    policy = StepPolicy(first, last, fields["reasoner"])
    return policy if "transformer" in scope else None


def _read_override(override: Mapping[str, Any]) -> StepPolicy | None:
    _check_keys(override, ("enabled", *_WINDOWS, "reasoner"), required=False)
    fields = dict(override)
    if not isinstance(enabled := fields.pop("enabled", True), bool):
        raise QuantizationError(f"enabled must be true or false, not {enabled!r:.60}")
    if not enabled and fields:
        raise QuantizationError(f"enabled is false, so {some(fields)} cannot be given")
    fields["reasoner"] = str(fields.get("reasoner", "a16")).lower()
    policy = StepPolicy(**fields)
    return policy if enabled and policy != StepPolicy(0, 0, "native") else None


def _mapping(value: Any, name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise QuantizationError(f"{name} must be a mapping, not {value!r:.60}")
    return value


def _check_keys(fields: Mapping[str, Any], known: Iterable[str], required: bool = True) -> None:
    for key in fields:
        if key not in known:
            raise unknown("field", key, known)
    if required and (missing := sorted(set(known) - set(fields))):
        raise QuantizationError(f"it lacks {', '.join(missing)}")


def _may_quantize_inputs(config: QuantConfig | None) -> bool:
    """A mixed block that lists no layer cannot tell; attaching looks at the layers themselves."""
    if config is None:
        return False
    schemes = list(filter(None, _schemes(config)))
    return any(scheme.input for scheme in schemes) if schemes else not config.kv_cache


def _schemes(config: QuantConfig) -> Iterator[Scheme | None]:
    yield from (config.scheme(Layer("layer", kind)) for kind in ("linear", "expert"))
    yield from config.targets().values()
    for inner in filter(None, map(rule_config, config.rules.values())):
        yield from _schemes(inner)
