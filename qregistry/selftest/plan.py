"""Which checks there are, and how they share five minutes."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.base.threads import thread_count

from . import kernels, speeds
from .checks import Check, Found, Result
from .processes import run_checks
from .setup import Setup, describe, versions

PARTS = "decoding", "matmul", "experts", "cache", "training", "quantizing", "speed"
METHODS = "wint3", "wint4", "wint6", "wint8", "wfp8afp8", "block_wise_fp8", "w4a8", "nvfp4", "mxfp4"
ROWS = 1, 13, 30, 60, 100, 250, 1000  # one of each size class
EXPERT_METHODS, TOKENS = ("wint4", "block_wise_fp8"), (1, 40, 400)
CACHE_TYPES = "int8", "int4_zp", "float8_e4m3fn"
RECIPES = "nvfp4", "mxfp4"

# Seconds from the start, by which each round ends.
DEVICE_DEADLINE, KERNEL_DEADLINE, SPEED_DEADLINE = 60, 200, 280
CHECK_SECONDS, SPEED_SECONDS = 100, 60
MAX_JOBS = 6  # each holds a framework, and on a GPU a context of about 0.5 GB


class Report(NamedTuple):
    """`machine` has the backend, device, hardware and dtype, if the device could be opened."""

    versions: dict[str, str]
    machine: dict[str, str]
    results: list[Result]

    @property
    def passed(self) -> bool:
        return all(result.status != "failed" for result in self.results)


def run(
    setup: Setup,
    parts: Sequence[str] = PARTS,
    jobs: int | None = None,
    on_result: Callable[[Result], None] = lambda result: None,
) -> Report:
    """Kernels are checked side by side, and then speeds are measured one at a time."""
    start = time.monotonic()
    for part in parts:
        if part not in PARTS:
            raise unknown_choice("part", part, PARTS)
    opening = Check("device", "opening", partial(setup.call, describe))
    (opened,) = run_checks([opening], 1, DEVICE_DEADLINE, DEVICE_DEADLINE)
    if opened.status == "unavailable":
        raise QuantizationError(opened.reason)
    if opened.status == "failed":
        return Report(versions(), {}, [opened])

    jobs = jobs or min(thread_count(), MAX_JOBS)
    rounds = (
        (kernel_checks(setup), jobs, KERNEL_DEADLINE, CHECK_SECONDS),
        (speed_checks(setup), 1, SPEED_DEADLINE, SPEED_SECONDS),
    )
    results = []
    for checks, width, deadline, each in rounds:
        asked = [check for check in checks if check.part.split()[0] in parts]
        arrived = {}
        for result in run_checks(asked, width, start + deadline - time.monotonic(), each):
            on_result(result)
            arrived[result.part, result.name] = result
        results += [arrived[check.part, check.name] for check in asked]
    return Report(versions(), opened.found, results)


def kernel_checks(setup: Setup) -> Iterator[Check]:
    """The longest part comes first."""

    def check(part: str, name: str, function: Callable[..., Found], *arguments: object) -> Check:
        return Check(part, name, partial(setup.call, function, *arguments))

    yield check("decoding", "fused step", kernels.decoding)
    for method in METHODS:
        for rows in ROWS:
            yield check(f"matmul {method}", f"M={rows}", kernels.matmul, method, rows)
    for method in EXPERT_METHODS:
        for tokens in TOKENS:
            arguments = method, tokens, kernels.EXPERTS
            yield check(f"experts {method}", f"M={tokens}", kernels.matmul, *arguments)
    for kind in CACHE_TYPES:
        yield check("cache", kind, kernels.kv_cache, kind)
    for recipe in RECIPES:
        yield check("training", recipe, kernels.training, recipe)
    yield check("training", "wint4 gradient", kernels.input_gradient, "wint4")
    yield check("quantizing", "scale search", kernels.scale_search, "wint3")
    yield check("quantizing", "GPTQ", kernels.gptq, "wint4")


def speed_checks(setup: Setup) -> Iterator[Check]:
    """Peers come last, in a process of their own: they may compile for long, or crash."""
    for part, peers in (("speed", False), ("speed of peers", True)):
        for name, function in (("decoding", speeds.decoding), ("layer", speeds.layer)):
            yield Check(part, name, partial(setup.call, function, peers), peer=peers)
