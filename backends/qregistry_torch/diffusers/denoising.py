"""Following a diffusers pipeline's denoising loop, to tell its denoisers each step.

Pipelines have no common callback, guidance calls the denoiser several times a step, and only some
schedulers count. But every loop opens a progress bar and calls `scheduler.step` once an iteration,
so those calls are watched. They lie outside the denoiser, which can therefore be compiled.
"""

from collections.abc import Callable, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps

from diffusers import DiffusionPipeline, SchedulerMixin

from qregistry.base.errors import warn
from qregistry.steps.schedule import Schedule, schedule_of


@dataclass
class _Run:
    """One call of a pipeline."""

    pipeline: DiffusionPipeline
    schedules: list[Schedule]
    step: int = 0
    steps: int = 0
    stepped: bool = False

    def move(self, step: int, steps: int) -> None:
        self.step = step
        self.steps = steps
        if steps:
            for schedule in self.schedules:
                schedule.set_step(min(step, steps - 1), steps)


_RUN: ContextVar[_Run | None] = ContextVar("qregistry.run", default=None)


def follow(pipeline: DiffusionPipeline) -> None:
    """From now on, each call of the pipeline drives the policies that its components have."""
    _watch(pipeline, ("__call__", _call), ("progress_bar", _progress_bar))


def _call(
    original: Callable, pipeline: DiffusionPipeline, /, *args: object, **kwargs: object
) -> object:
    run = _Run(pipeline, list(filter(None, map(schedule_of, vars(pipeline).values()))))
    if not run.schedules:
        return original(pipeline, *args, **kwargs)
    if scheduler := getattr(pipeline, "scheduler", None):  # users swap it between calls
        _watch(scheduler, ("set_timesteps", _set_timesteps), ("step", _step))
    token = _RUN.set(run)
    try:
        result = original(pipeline, *args, **kwargs)
    finally:
        _RUN.reset(token)
        for schedule in run.schedules:
            schedule.reset()
    if not run.stepped:
        warn(
            f"{type(pipeline).__name__} never called scheduler.step, so the step policy could not "
            "follow it; call steps.set_step from its callback"
        )
    return result


def _set_timesteps(
    original: Callable, scheduler: SchedulerMixin, /, *args: object, **kwargs: object
) -> object:
    result = original(scheduler, *args, **kwargs)
    if run := _run_of(scheduler):
        run.move(0, len(scheduler.timesteps))
    return result


def _progress_bar(
    original: Callable,
    pipeline: DiffusionPipeline,
    iterable: object = None,
    total: int | None = None,
) -> object:
    """Only now is the loop's length known, if it covers a part of the timesteps."""
    if (run := _RUN.get()) and pipeline is run.pipeline:
        steps = len(iterable) if isinstance(iterable, Sized) else None
        steps = steps or getattr(pipeline, "_num_timesteps", None)
        scheduler: SchedulerMixin = getattr(pipeline, "scheduler", None)
        if not steps and total and (asked := getattr(scheduler, "num_inference_steps", None)):
            steps = run.steps - (asked - total) * scheduler.order  # Heun's steps count twice
        run.move(0, steps or run.steps)
    return original(pipeline, iterable, total)


def _step(
    original: Callable, scheduler: SchedulerMixin, /, *args: object, **kwargs: object
) -> object:
    result = original(scheduler, *args, **kwargs)
    if run := _run_of(scheduler):
        run.stepped = True
        run.move(run.step + 1, run.steps)
    return result


def _run_of(scheduler: SchedulerMixin) -> _Run | None:
    """Pipelines copy their scheduler for a second modality; a copy's steps do not count."""
    run = _RUN.get()
    return run if run and scheduler is getattr(run.pipeline, "scheduler", None) else None


def _watch(instance: object, *wrappers: tuple[str, Callable]) -> None:
    if not hasattr(instance, "_is_watched"):
        base: type = type(instance)
        instance.__class__ = _subclass(base, wrappers)


@cache
def _subclass(base: type, wrappers: tuple[tuple[str, Callable], ...]) -> type:
    """It has its base's name and signatures, both of which diffusers reads."""

    def method(original: Callable, wrapper: Callable) -> Callable:
        return wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    members: dict[str, object] = {
        name: method(getattr(base, name), wrapper)
        for name, wrapper in wrappers
        if hasattr(base, name)
    }
    members["__reduce_ex__"] = lambda self, _: (_blank, (base, wrappers), vars(self))
    members |= {"__module__": base.__module__, "_is_watched": True}
    return type(base.__name__, (base,), members)


def _blank(base: type, wrappers: tuple) -> object:
    return object.__new__(_subclass(base, wrappers))
