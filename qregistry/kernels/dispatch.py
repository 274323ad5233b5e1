"""Choosing a kernel: accept, build and check each candidate in turn, fall back, and remember."""

import importlib.util
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qregistry.base.errors import warn

from .runtime import Device, Runtime

T = TypeVar("T")

# How the driver, torch, Paddle, CuPy and cuBLAS report a failed allocation.
_OUT_OF_MEMORY = ("out of memory", "out_of_memory", "alloc_failed")


class KernelFailure(Exception):
    """Why a kernel cannot serve. Details that vary with the layer go last, in parentheses."""

    lasting = True  # if not, the kernel is tried again at its next use


class Mismatch(KernelFailure):
    """A kernel's results are wrong."""


@dataclass(frozen=True)
class Candidate(Generic[T]):
    """A kernel that may serve a case.

    Attributes:
        build: Imports and compiles it. It returns None if it is not meant for this case.
        refusal: Why it cannot run here, if that is known without building it.
        check: Runs it on a sample, for `compare` with the reference.
    """

    name: str
    build: Callable[[], T | None]
    refusal: str | None = None
    check: Callable[[T], None] | None = None

    def prepare(self) -> T | None:
        """The kernel, built and checked."""
        if self.refusal:
            raise KernelFailure(self.refusal)
        kernel = self.build()
        if kernel is not None and self.check:
            self.check(kernel)
        return kernel


class Verdict(NamedTuple):
    """The outcome of building and checking one kernel. `reason` is None if it passed."""

    operation: str
    kernel: str
    reason: str | None


@dataclass
class _Recheck:
    verdicts: list[Verdict] = field(default_factory=list)
    chosen: dict["Dispatcher", dict] = field(default_factory=dict)


_recheck: ContextVar[_Recheck | None] = ContextVar("recheck", default=None)
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()
_warned: set[tuple[str, Device, str]] = set()


class Dispatcher(Generic[T]):
    """The kernel that serves each case of one operation, such as `matmul`."""

    def __init__(self, operation: str) -> None:
        self.operation = operation
        self.chosen: dict[Hashable, T] = {}
        _dispatchers.add(self)

    def choose(
        self,
        key: Hashable,
        candidates: Iterable[Candidate[T]],
        device: Device,
        runtime: Runtime | None,
    ) -> T:
        """The first candidate that works. The last is the last resort, whose errors are raised.

        The choice is kept for `key`, unless a better candidate only lacked memory.
        """
        recheck = _recheck.get()
        chosen = recheck.chosen.setdefault(self, {}) if recheck else self.chosen
        if key in chosen:
            return chosen[key]
        *preferred, last_resort = candidates
        failures: list[Verdict] = []
        kernel = None
        lasting = True
        for candidate in preferred:
            try:
                kernel = with_memory_retry(candidate.prepare, device, runtime)
            except Exception as error:  # compilers and drivers raise many types
                lasting &= _is_lasting(error)
                failures.append(Verdict(self.operation, candidate.name, reason_of(error)))
            if kernel is not None:
                break
        else:
            candidate = last_resort
            kernel = candidate.prepare()
        assert kernel is not None
        if lasting:
            chosen[key] = kernel
        if recheck:
            recheck.verdicts += [*failures, Verdict(self.operation, candidate.name, None)]
        else:
            for operation, failed, reason in failures:
                warn_of_fallback(operation, failed, device, str(reason), candidate.name)
        return kernel


def compare(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float = 0.0) -> None:
    """Raise `Mismatch` unless each row is within this relative distance: by default, equal."""
    if found.shape != expected.shape:
        raise Mismatch(f"its {what} differ from the reference (in shape: {found.shape})")
    if np.array_equal(found, expected):
        return
    error = distance(found, expected)
    if not (tolerance and error <= tolerance):  # NaN fails too
        raise Mismatch(f"its {what} differ from the reference (by {error:.2g})")


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error of a row, which is the last axis; NaN if there is a NaN."""
    expected = np.atleast_1d(expected).astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors = np.linalg.norm(found.astype(np.float64) - expected, axis=-1)
        return float(np.max(errors / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)))


def warn_of_fallback(
    operation: str, kernel: str, device: Device, reason: str, fallback: str
) -> None:
    """Warn once for each operation, device and cause."""
    cause = operation, device, reason.partition(" (")[0]
    if cause not in _warned:
        _warned.add(cause)
        warn(
            f"the {kernel} kernel for {operation} failed on {device}: {reason}; "
            f"falling back to the slower {fallback} kernel"
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, MemoryError) or any(s in str(error).lower() for s in _OUT_OF_MEMORY)
    return said or is_out_of_memory(error.__cause__)


def with_memory_retry(action: Callable[[], T], device: Device, runtime: Runtime | None) -> T:
    """A framework keeps the memory that its tensors have freed, which may leave the driver none."""
    try:
        return action()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    if runtime:  # out here, no traceback holds the first try's tensors
        runtime.release_memory(device)
    return action()


def missing_package(*modules: str) -> str | None:
    """A refusal that names the first of these modules that is not installed."""
    for module in modules:
        parent = module.partition(".")[0]
        if not (importlib.util.find_spec(parent) and importlib.util.find_spec(module)):
            package = module.replace(".", "-")
            return f"it needs {package}, which is not installed (pip install {package})"
    return None


@contextmanager
def rechecking() -> Iterator[list[Verdict]]:
    """Inside, kernels are checked afresh, and the verdicts listed in the place of warnings."""
    recheck = _Recheck()
    token = _recheck.set(recheck)
    try:
        yield recheck.verdicts
    finally:
        _recheck.reset(token)


def is_rechecking() -> bool:
    return _recheck.get() is not None


def forget() -> None:
    """Drop every choice, and warn anew."""
    _warned.clear()
    for dispatcher in _dispatchers:
        dispatcher.chosen.clear()


def _is_lasting(error: Exception) -> bool:
    return error.lasting if isinstance(error, KernelFailure) else not is_out_of_memory(error)


def reason_of(error: Exception) -> str:
    """One line. Triton puts the source before its message; a driver, advice after it."""
    if is_out_of_memory(error):
        return "there was no memory for its check, which the next use will repeat"
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if type(error).__module__.startswith("triton") else 0][:300]
