"""The diffusion-step policy: 16-bit inputs in the first and last steps, quantized ones between."""

from qregistry.config.steps import StepPolicy, resolve_step_policy

from .schedule import attach, detach, reset, schedule_of, set_step

__all__ = [
    "StepPolicy",
    "attach",
    "detach",
    "reset",
    "resolve_step_policy",
    "schedule_of",
    "set_step",
]
