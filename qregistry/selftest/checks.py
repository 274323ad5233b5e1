"""A check, and what came of it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from qregistry.base.errors import QuantizationWarning
from qregistry.base.performance import PerformanceWarning
from qregistry.kernels import KernelFailure

Status = Literal["passed", "failed", "unavailable"]
Found = dict[str, Any]  # what JSON can hold
FALLBACK_WARNINGS = QuantizationWarning, PerformanceWarning


class Unavailable(Exception):
    """What a check is about does not run here by design. The message says why."""


@dataclass(frozen=True)
class Result:
    """`reason` says why a check did not pass, and `found` holds what one that passed found."""

    part: str
    name: str
    status: Status
    reason: str = ""
    found: Found = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    """The checks of one part share a process, so `run` must be picklable.

    Attributes:
        run: Returns what it found, or raises.
        peer: It runs another library's code, whose faults are no failure of ours.
    """

    part: str
    name: str
    run: Callable[[], Found | None]
    peer: bool = False

    def judge(self) -> Result:
        """Run it in this process. Every fallback warns, so with a warning it has not passed."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            for category in FALLBACK_WARNINGS:
                warnings.simplefilter("always", category)
            try:
                result = Result(self.part, self.name, "passed", found=self.run() or {})
            except Unavailable as reason:
                return Result(self.part, self.name, "unavailable", _line(reason))
            except KernelFailure as reason:
                result = self.failed(_line(reason))
            except Exception as error:  # compilers, drivers and frameworks raise many types
                return self.failed(f"{type(error).__name__}: {_line(error)}")
        fallbacks = [each.message for each in caught if each.category in FALLBACK_WARNINGS]
        return self.failed(_line(fallbacks[0])) if fallbacks else result

    def failed(self, reason: str) -> Result:
        return Result(self.part, self.name, "unavailable" if self.peer else "failed", reason)


def _line(message: object) -> str:
    return " ".join(str(message).split())[:400]
