"""A policy on a model: its layers ask one `Schedule` for the mode at each call."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from qregistry.backend import Backend, backend_of
from qregistry.base.arrays import Module, namespace
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.config.steps import OVERRIDE, STORED, StepPolicy, no_eligible_layer, requested
from qregistry.layers.linear import PackedLinearMethod, packed_method
from qregistry.layers.operands import check_buffers
from qregistry.loading.library import pipeline_library
from qregistry.loading.state import QuantizationState, quantized_layers
from qregistry.naming.families import family_of
from qregistry.naming.rules import Rules

REASONER_KEY = "reasoner_layers"  # beside the policy in `runtime`, where other readers ignore it
_REASONER = ("language_model", "reasoner")  # the usual names of a denoiser's language tower

Model = TypeVar("Model", bound=Module)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode: str | None = None  # torch 2.11 would compile a class's default in for good


class Schedule:
    """The present step's mode. Each thread and each asyncio task has its own."""

    def __init__(self, policy: StepPolicy, backend: Backend) -> None:
        self.policy = policy
        self._backend = backend
        self._mode: ContextVar[str | None] = ContextVar("qregistry.step", default=None)
        self._thread = _Thread()  # torch.compile can guard on this, but cannot read a ContextVar

    def __reduce__(self) -> tuple:
        return Schedule, (self.policy, self._backend)  # a copy of a model starts at no step

    def __call__(self) -> str | None:
        return self._thread.mode if self._backend.is_compiling() else self._mode.get()

    def set_step(self, step: int, steps: int) -> None:
        self._set("a16" if self.policy.mode(step, steps) == "a16" else None)

    def reset(self) -> None:
        self._set(None)

    def _set(self, mode: str | None) -> None:
        self._thread.mode = mode
        self._mode.set(mode)


def attach(
    model: Model,
    policy: StepPolicy | Mapping[str, Any] | None = StepPolicy(),  # noqa: B008, it is frozen
    reasoner_layers: Sequence[str] | None = None,
) -> Model:
    """Give a quantized model or a diffusers pipeline a policy, in place of any that it had.

    A pipeline then sets the steps itself. In a loop of your own, call `set_step`.

    Args:
        policy: A `StepPolicy`, or its fields as in an override. None removes the policy.
        reasoner_layers: Patterns of the layers that follow `policy.reasoner` and not the steps.
    """
    if policy is not None and not isinstance(policy, StepPolicy):
        policy, _ = requested({}, {OVERRIDE: policy})
    if library := pipeline_library(model):
        denoisers = [
            each for each in library.denoisers(model).values() if any(quantized_layers(each))
        ]
        if policy and not denoisers:
            raise no_eligible_layer()
        for denoiser in denoisers:
            _attach(denoiser, policy, reasoner_layers)
        library.follow_steps(model)
    else:
        _attach(model, policy, reasoner_layers)
    return model


def _attach(
    model: Module, policy: StepPolicy | None, reasoner_layers: Sequence[str] | None
) -> None:
    layers = dict(quantized_layers(model))
    methods = {name: method for name, layer in layers.items() if (method := packed_method(layer))}
    state = QuantizationState.of(model)
    runtime = dict(stored) if isinstance(stored := state.policies(), Mapping) else {}
    runtime.pop(STORED, None)
    switches: dict[str, Callable[[], str | None]] = {}
    schedule = None
    if policy:
        schedule = Schedule(policy, backend_of(model))
        if reasoner_layers is not None:
            runtime[REASONER_KEY] = reasoner_layers
        reasoner = _reasoner(model, runtime.get(REASONER_KEY), list(layers))
        for name, method in methods.items():
            is_reasoner = reasoner.match(name)
            if method.scheme.input and not (is_reasoner and policy.reasoner != "a16"):
                with error_context(name or "the layer"):
                    _check(layers[name], method)
                switches[name] = _always_a16 if is_reasoner else schedule
        if not switches:
            raise no_eligible_layer()
        runtime[STORED] = policy.to_dict()
    for name, method in methods.items():
        method.switch = switches.get(name)
    state.runtime = runtime
    state.attach(model)
    model.qregistry_schedule = schedule  # type: ignore[attr-defined]


def attach_stored(model: Module, runtime: object) -> None:
    """Attach the policy in the `runtime` block of a checkpoint or a flag, if there is one."""
    if policy := requested({"runtime": runtime}, None)[0]:
        attach(model, policy)


def detach(model: Model) -> Model:
    """Remove a model's or a pipeline's policy. The weights stay quantized."""
    return attach(model, None)


def schedule_of(model: object) -> Schedule | None:
    """A model's schedule, whose `policy` is the attached one."""
    return getattr(model, "qregistry_schedule", None)


def set_step(model: Module, step: int, steps: int) -> None:
    """Say that this thread or task is at iteration `step` of `steps`, counted from 0."""
    _required(model).set_step(step, steps)


def reset(model: Module) -> None:
    """Go back to the mode that the layers were loaded with."""
    _required(model).reset()


def _required(model: Module) -> Schedule:
    if schedule := schedule_of(model):
        return schedule
    raise QuantizationError(
        f"this {type(model).__name__} has no step policy; pass the denoiser, after steps.attach"
    )


def _always_a16() -> str:
    return "a16"


def _reasoner(model: Module, patterns: object, names: list[str]) -> Rules[None]:
    if patterns is None:
        family = family_of({"architectures": [type(model).__name__]})
        return Rules(dict.fromkeys(family.reasoner_layers or _REASONER))
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise QuantizationError(f"{REASONER_KEY} must be a list of patterns, not {patterns!r:.60}")
    rules = Rules(dict.fromkeys(patterns))
    if idle := rules.unused(names):
        raise QuantizationError(f"{REASONER_KEY}: no quantized layer matches {abbreviate(idle)}")
    return rules


def _check(layer: Module, method: PackedLinearMethod) -> None:
    """The live buffers, which a state dict may have replaced since loading checked them."""
    layout = method.layout
    check_buffers(layout, method.backend.buffers(layer), method.backend)
    for expert in range(layout.experts) or [None]:
        weight = method.weight(layer, expert).validate()
        # Under a second scale, an all-zero block may well have the scale 0.
        scales = weight.scales if weight.second_scale is None else weight.second_scale
        if not namespace(scales).all(scales > 0):
            raise QuantizationError("its weight scale is not positive")
