"""How calls are timed: with cold caches, in interleaved rounds, by the median."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from qregistry.base.threads import thread_count, unpin

from .testbed import Testbed

Call = Callable[[], object]

ROUNDS = 9
ROUND_SECONDS = 0.02  # a round leaves out copies that would take it beyond this
COLD_BYTES = {"cpu": 128 << 20, "cuda": 300 << 20}  # several times the last-level cache
MAX_COPIES = {"cpu": 6, "cuda": 2048}  # a CPU's caches are also swept before each round


def cold_copies(testbed: Testbed, nbytes: int) -> int:
    """How many copies of a weight keep each read cold."""
    return min(COLD_BYTES[testbed.device.type] // nbytes + 2, MAX_COPIES[testbed.device.type])


def time_calls(
    testbed: Testbed, calls: Mapping[str, Sequence[Call]], eager: Iterable[str] = ()
) -> dict[str, dict[str, float]]:
    """Microseconds per call (`us`) for each layer, given a call on each copy of its weight.

    On a GPU that is the time in a replayed graph, and `host_us` is what an eager call costs the
    host. Those named in `eager` cannot be captured, and are timed by the clock.
    """
    rounds: dict[tuple[str, str], tuple[Callable[[], float], int]] = {}
    for name, each in calls.items():
        each[0]()  # compiles
        once = _clock(each[:1], testbed.synchronize)
        if testbed.on_cpu or once > 1e-3:
            each = each[: max(2, int(ROUND_SECONDS / once))]
        if testbed.on_cpu:
            rounds[name, "us"] = partial(_cold, each), len(each) - 1
        elif name in eager:
            rounds[name, "us"] = partial(_clock, each, testbed.synchronize), len(each)
        else:
            rounds[name, "us"] = testbed.backend.capture(each), len(each)
            few = [each[0]] * 16  # too few to fill the launch queue, and so to wait for the GPU
            rounds[name, "host_us"] = partial(_host, few, testbed.synchronize), len(few)
    samples = [{key: run() / n for key, (run, n) in rounds.items()} for _ in range(ROUNDS)]
    result: dict[str, dict[str, float]] = {name: {} for name in calls}
    for name, unit in rounds:
        result[name][unit] = 1e6 * statistics.median(sample[name, unit] for sample in samples)
    return result


def _clock(calls: Sequence[Call], wait: Call = lambda: None) -> float:
    wait()
    start = time.perf_counter()
    for call in calls:
        call()
    wait()
    return time.perf_counter() - start


def _host(calls: Sequence[Call], wait: Call) -> float:
    wait()
    return _clock(calls)


def _cold(calls: Sequence[Call]) -> float:
    """The sweep also outlasts the spinning of the previous layer's idle threads."""
    with ThreadPoolExecutor(thread_count(), initializer=unpin) as pool:
        list(pool.map(np.max, [_ballast()] * thread_count()))
    calls[0]()  # wakes this one's threads, and brings its code back
    return _clock(calls[1:])


@cache
def _ballast() -> np.ndarray:
    return np.ones(COLD_BYTES["cpu"], np.uint8)
