"""The step policy, in a checkpoint's spelling and in an override's. Both fail closed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.base.options import Validated

from .resolution import resolve

Mode = Literal["a16", "native"]
Source = Literal["additional_config_disabled", "additional_config", "checkpoint", "none"]
Count = Annotated[int, Field(ge=0)]

STORED = "diffusion_step_policy"  # the key in quantization_config.runtime
OVERRIDE = "cosmos3_mixed_precision"  # the key in additional_config


class _Strict(Validated):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Window(_Strict):
    count: Count
    mode: Literal["a16"]


class _Stored(_Strict):
    schema_version: Annotated[int, Field(ge=1, le=1)]  # a Literal would take true for 1
    type: Literal["first_last_n"]
    index_space: Literal["denoising_loop_iteration"]
    default_mode: Literal["native"]
    overlap: Literal["a16"]
    scope: Annotated[list[str], Field(min_length=1)]
    first_steps: _Window
    last_steps: _Window
    reasoner: Mode


class _Override(_Strict):
    enabled: bool = True
    first_steps: Count = 3
    last_steps: Count = 3
    reasoner: Annotated[Mode, BeforeValidator(lambda value: str(value).lower())] = "a16"

    @model_validator(mode="after")
    def _disabled_takes_no_fields(self) -> Self:
        if not self.enabled and (given := sorted(self.model_fields_set - {"enabled"})):
            raise ValueError(f"enabled is false, so {abbreviate(given)} cannot be given")
        return self


@dataclass(frozen=True)
class StepPolicy:
    """How many steps at each end run with 16-bit inputs, and the mode of the reasoner's layers."""

    first_steps: int = 3
    last_steps: int = 3
    reasoner: Mode = "a16"

    def __post_init__(self) -> None:
        _Stored.parse(self.to_dict())

    def mode(self, step: int, steps: int) -> Mode:
        """The mode of a loop's iteration, counted from 0."""
        if not 0 <= step < steps:
            raise QuantizationError(f"a loop of {steps} steps, counted from 0, has no step {step}")
        return "native" if self.first_steps <= step < steps - self.last_steps else "a16"

    def to_dict(self) -> dict[str, Any]:
        """As a checkpoint stores it."""
        return {
            "schema_version": 1,
            "type": "first_last_n",
            "index_space": "denoising_loop_iteration",
            "default_mode": "native",
            "overlap": "a16",
            "scope": ["transformer"],
            "first_steps": {"count": self.first_steps, "mode": "a16"},
            "last_steps": {"count": self.last_steps, "mode": "a16"},
            "reasoner": self.reasoner,
        }


def resolve_step_policy(
    quantization_config: object, additional_config: object = None
) -> tuple[StepPolicy | None, Source]:
    """The policy that applies and where it came from. An override replaces a stored policy.

    Args:
        quantization_config: That block of the denoiser's config.json, or None.
        additional_config: A mapping that may hold an override under `cosmos3_mixed_precision`.
    """
    block = quantization_config if isinstance(quantization_config, Mapping) else {}
    policy, source = requested(block, additional_config)
    if policy and not _may_quantize_inputs(block):
        raise no_eligible_layer()
    return policy, source


def requested(
    block: Mapping[str, Any], additional_config: object
) -> tuple[StepPolicy | None, Source]:
    """`resolve_step_policy`, whether or not the policy has anything to switch."""
    additional = _mapping(
        {} if additional_config is None else additional_config, "additional_config"
    )
    if OVERRIDE in additional:
        policy = _read_override(_mapping(additional[OVERRIDE], OVERRIDE))
        return policy, "additional_config" if policy else "additional_config_disabled"
    runtime = _mapping(block.get("runtime", {}), "quantization_config.runtime")
    policy = _read_stored(_mapping(runtime[STORED], STORED)) if STORED in runtime else None
    return policy, "checkpoint" if policy else "none"


def no_eligible_layer() -> QuantizationError:
    return QuantizationError(
        "a step policy switches the quantization of inputs, but no layer quantizes them. Use a "
        f'method such as fp8 or nvfp4, or additional_config={{"{OVERRIDE}": {{"enabled": False}}}}'
    )


def _read_stored(fields: dict[str, Any]) -> StepPolicy | None:
    with error_context(STORED):
        stored = _Stored.parse(fields)
    policy = StepPolicy(stored.first_steps.count, stored.last_steps.count, stored.reasoner)
    return policy if "transformer" in stored.scope else None


def _read_override(fields: dict[str, Any]) -> StepPolicy | None:
    with error_context(OVERRIDE):
        override = _Override.parse(fields)
    policy = StepPolicy(override.first_steps, override.last_steps, override.reasoner)
    return policy if override.enabled and policy != StepPolicy(0, 0, "native") else None


def _mapping(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise QuantizationError(f"{name} must be a mapping, not {value!r:.60}")
    return dict(value)


def _may_quantize_inputs(block: Mapping[str, Any]) -> bool:
    """A mixed block that lists no layer cannot tell; attaching looks at the layers themselves."""
    config = resolve(None, {"quantization_config": block})
    if config is None:
        return False
    schemes = [s for each in config.nested() for s in each.schemes(False).values() if s]
    return any(scheme.input for scheme in schemes) if schemes else not config.kv_cache
