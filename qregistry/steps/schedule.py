"""A policy on a model: its layers ask one `Schedule` for the mode at each call."""

import pkgutil
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from qregistry.backend import backend_of
from qregistry.base.arrays import namespace
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.config.steps import OVERRIDE, STORED, StepPolicy, no_eligible_layer, requested
from qregistry.loading.models import QuantizationState, quantized_layers
from qregistry.naming.rules import Rules

REASONER_KEY = "reasoner_layers"  # beside the policy in `runtime`, where other readers ignore it
# The language tower inside a denoiser: by the model's class, or else by its usual names.
_REASONERS = {"Cosmos3OmniTransformer": ["mlp", "to_q", "to_k", "to_v", "to_out"]}
_REASONER = ["language_model", "reasoner"]


class _Thread(threading.local):
    mode: str | None = None


class Schedule:
    """The present step's mode. Each thread and each asyncio task has its own."""

    def __init__(self, policy: StepPolicy, is_compiling: Callable[[], bool]) -> None:
        self.policy, self._is_compiling = policy, is_compiling
        self._mode: ContextVar[str | None] = ContextVar("qregistry.step", default=None)
        self._thread = _Thread()  # torch.compile can guard on this, but cannot read a ContextVar

    def __reduce__(self) -> tuple:
        return Schedule, (self.policy, self._is_compiling)  # a copy of a model starts at no step

    def __call__(self) -> str | None:
        return self._thread.mode if self._is_compiling() else self._mode.get()

    def set_step(self, step: int, steps: int) -> None:
        self._set("a16" if self.policy.mode(step, steps) == "a16" else None)

    def reset(self) -> None:
        self._set(None)

    def _set(self, mode: str | None) -> None:
        self._thread.mode = mode
        self._mode.set(mode)


def attach(
    model: Any,
    policy: StepPolicy | Mapping[str, Any] | None = StepPolicy(),  # noqa: B008, it is frozen
    reasoner_layers: Sequence[str] | None = None,
) -> Any:
    """Give a quantized model or a diffusers pipeline a policy, in place of any that it had.

    A pipeline then sets the steps itself. In a loop of your own, call `set_step`.

    Args:
        policy: A `StepPolicy`, or its fields as in an override. None removes the policy.
        reasoner_layers: Patterns of the layers that follow `policy.reasoner` and not the steps.
    """
    if policy is not None and not isinstance(policy, StepPolicy):
        policy, _ = requested({}, {OVERRIDE: policy})
    if any(cls.__name__ == "DiffusionPipeline" for cls in type(model).__mro__):
        pkgutil.resolve_name("qregistry_torch.diffusers.pipelines:attach")(
            model, policy, reasoner_layers
        )
        return model
    backend, layers = backend_of(model), dict(quantized_layers(model))
    applied = getattr(model, "qregistry", None) or QuantizationState(None)
    runtime = _runtime(applied)
    runtime = dict(runtime) if isinstance(runtime, Mapping) else {}
    runtime.pop(STORED, None)
    switches: dict[str, Callable[[], str | None]] = {}
    schedule = None
    if policy:
        is_torch = backend.name == "torch"
        is_compiling = pkgutil.resolve_name("torch.compiler:is_compiling") if is_torch else bool
        schedule = Schedule(policy, is_compiling)
        if reasoner_layers is not None:
            runtime[REASONER_KEY] = reasoner_layers
        reasoner = _reasoner(model, runtime.get(REASONER_KEY), list(layers))
        for name, layer in layers.items():
            is_reasoner = reasoner.match(name)
            if layer.quant_method.scheme.input and not (is_reasoner and policy.reasoner != "a16"):
                with error_context(name or "the layer"):
                    _check(layer)
                switches[name] = _always_a16 if is_reasoner else schedule
        if not switches:
            raise no_eligible_layer()
        runtime[STORED] = policy.to_dict()
    for name, layer in layers.items():
        layer.quant_method.switch = switches.get(name)
    applied.runtime = runtime
    model.qregistry, model.qregistry_schedule = applied, schedule
    return model


def attach_stored(model: Any) -> None:
    """Attach the policy that came with the model's checkpoint or flag, if there is one."""
    runtime = _runtime(model.qregistry)
    if runtime is not None and (policy := requested({"runtime": runtime}, None)[0]):
        attach(model, policy)


def detach(model: Any) -> Any:
    """Remove a model's or a pipeline's policy. The weights stay quantized."""
    return attach(model, None)


def schedule_of(model: Any) -> Schedule | None:
    """A model's schedule, whose `policy` is the attached one."""
    return getattr(model, "qregistry_schedule", None)


def set_step(model: Any, step: int, steps: int) -> None:
    """Say that this thread or task is at iteration `step` of `steps`, counted from 0."""
    _required(model).set_step(step, steps)


def reset(model: Any) -> None:
    """Go back to the mode that the layers were loaded with."""
    _required(model).reset()


def _required(model: Any) -> Schedule:
    if schedule := schedule_of(model):
        return schedule
    raise QuantizationError(
        f"this {type(model).__name__} has no step policy; pass the denoiser, after steps.attach"
    )


def _always_a16() -> str:
    return "a16"


def _runtime(applied: QuantizationState) -> Any:
    return applied.config.runtime if applied.runtime is None and applied.config else applied.runtime


def _reasoner(model: Any, patterns: Any, names: list[str]) -> Rules[None]:
    if patterns is None:
        return Rules(dict.fromkeys(_REASONERS.get(type(model).__name__, _REASONER)))
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise QuantizationError(f"{REASONER_KEY} must be a list of patterns, not {patterns!r:.60}")
    rules = Rules(dict.fromkeys(patterns))
    if idle := rules.unused(names):
        raise QuantizationError(f"{REASONER_KEY}: no quantized layer matches {abbreviate(idle)}")
    return rules


def _check(layer: Any) -> None:
    """The live buffers, which a state dict may have replaced since loading checked them."""
    method = layer.quant_method
    layout = method.layout
    for name, (shape, _) in layout.buffers.items():
        if (found := tuple(layer._buffers[name].shape)) != shape:
            raise QuantizationError(
                f"its {name} must be {list(shape)} to cover {layout.n} x {layout.k} weights, "
                f"and are {list(found)}"
            )
    for expert in range(layout.experts) or [None]:
        weight = method.weight(layer, expert).validate()
        # Under a second scale, an all-zero block may well have the scale 0.
        scales = weight.scales if weight.second_scale is None else weight.second_scale
        if not namespace(scales).all(scales > 0):
            raise QuantizationError("its weight scale is not positive")
