"""A float weight to a `QuantizedWeight`, a band of rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from array_api_compat import device

from qregistry.base.arrays import (
    FLOATS,
    Array,
    all_finite,
    asarray_like,
    cast,
    dtype_name,
    namespace,
)
from qregistry.base.errors import QuantizationError
from qregistry.base.threads import thread_count, unpin
from qregistry.numerics.elements import round_scale
from qregistry.numerics.hadamard import rotate
from qregistry.numerics.scheme import Algorithm, Grid, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight, concatenate

from .ccq import encode_ccq
from .grid import Fit, extremes, fit_range, from_groups, second_scale, snap, to_groups
from .loops import PLAIN_LOOPS, Loops
from .search import factors, gains_without_data

T = TypeVar("T")

# Values per band: a core's cache on the CPU, enough to hide launches on a GPU.
CPU_BAND, GPU_BAND = 1 << 17, 1 << 25


def quantize_weight(
    weight: Array, scheme: Scheme, energy: Array | None = None, loops: Loops = PLAIN_LOOPS
) -> QuantizedWeight:
    """Round a float [N, K] array to the nearest codes; static input scales become dynamic.

    `energy` [K], the mean square of each input, tells a search which columns matter.
    """
    scheme = settle(scheme, weight)
    is_plain = _is_plain(scheme, energy is not None)
    if is_plain and (rounded := loops.round_rows(weight, scheme.weight)):
        codes, fit = rounded
        return assemble(scheme, codes, [fit])
    xp, grid, (n, k) = namespace(weight), scheme.weight, weight.shape
    whole = grid.group[0] == -1
    height = 1 if whole else grid.group[0]
    on_cpu = isinstance(weight, np.ndarray)
    step = max(1, (CPU_BAND if on_cpu else GPU_BAND) // (k * height)) * height

    def over_bands(work: Callable[[Array], T]) -> Iterator[T]:
        def one(start: int) -> T:
            return work(prepare(weight[start : start + step], scheme))

        starts = range(0, n, step)
        if not on_cpu or len(starts) == 1:
            yield from map(one, starts)
            return
        with ThreadPoolExecutor(thread_count(), initializer=unpin) as pool:
            yield from pool.map(one, starts)

    if grid.number.has_code_map:
        return concatenate([*over_bands(lambda band: encode_ccq(band, scheme))])
    second = shared = None
    if grid.second_scale:
        amax = xp.max(xp.stack([*over_bands(lambda band: xp.max(abs(band)))]))
        second = weight_second_scale(asarray_like(weight, amax).reshape(1), scheme)
    if whole:
        ranges = over_bands(lambda band: xp.stack(extremes(to_groups(band, grid))))
        shared = fit_range(*extremes(xp.concat([*ranges])), grid, second)
    importance = None if energy is None or height > 1 else to_groups(energy[None], grid)

    def round_band(band: Array) -> tuple[Array, Fit]:
        groups = to_groups(band, grid)
        fit = choose_fit(groups, scheme, second, importance, loops) if shared is None else shared
        return encode(groups, fit, grid, scheme.algorithm, band.shape), fit

    kind = xp.int8 if grid.number.is_integer else xp.uint8
    codes, fits = xp.empty((n, k), dtype=kind, device=device(weight)), []
    for number, (band, fit) in enumerate(over_bands(round_band)):
        codes[number * step : (number + 1) * step] = band
        fits.append(fit)
    return assemble(scheme, codes, fits[:1] if whole else fits)


def settle(scheme: Scheme, weight: Array) -> Scheme:
    """The scheme that this weight gets without calibration."""
    dtype = dtype_name(weight)
    if dtype not in FLOATS:
        raise QuantizationError(f"a {dtype} weight cannot be quantized; use {', '.join(FLOATS)}")
    return scheme.for_dtype(dtype).dynamic()


def prepare(rows: Array, scheme: Scheme) -> Array:
    """Rows of a weight as they are rounded: in float32, and rotated."""
    rows = cast(rows, "float32")
    require_finite(rows)
    return rotate(rows, scheme.hadamard)


def require_finite(values: Array) -> None:
    if not all_finite(values):
        raise QuantizationError("its weight holds NaN or infinity; the model is damaged")


def _is_searched(scheme: Scheme, has_data: bool) -> bool:
    gains = has_data or gains_without_data(scheme.weight)
    return scheme.algorithm == "search" and gains and bool(factors(scheme.weight))


def _is_plain(scheme: Scheme, has_data: bool) -> bool:
    """Whether each row by itself is snapped to integers over the whole range of its groups."""
    grid = scheme.weight
    by_row = grid.group[0] == 1 and not (grid.second_scale or scheme.hadamard)
    is_special = _is_searched(scheme, has_data) or _follows_paddle(grid, scheme.algorithm)
    return grid.number.is_integer and by_row and not is_special


def choose_fit(
    groups: Array,
    scheme: Scheme,
    second: Array | None,
    importance: Array | None = None,
    loops: Loops = PLAIN_LOOPS,
) -> Fit:
    if not _is_searched(scheme, importance is not None):
        return fit_range(*extremes(groups), scheme.weight, second)
    return loops.search(groups, scheme.weight, second, importance)


def weight_second_scale(amax: Array, scheme: Scheme) -> Array:
    """The second scale of a weight whose largest magnitude is `amax`, shaped [1]."""
    second = second_scale(amax, scheme.weight)
    if scheme.algorithm == "rtn":
        return second
    # Room for the search's larger scales. Being a power of two, it can later be made equal across
    # q, k and v, as serving engines assume, by shifting the block scales' exponents.
    return round_scale(second * 1.7, "e8m0")


def assemble(scheme: Scheme, codes: Array, fits: Iterable[Fit]) -> QuantizedWeight:
    """The weight with these codes, and the fits of its bands of rows from top to bottom."""
    xp = namespace(codes)
    scales, zeros, seconds = zip(*fits, strict=True)
    return QuantizedWeight(
        scheme,
        codes,
        xp.concat(scales),
        None if zeros[0] is None else cast(xp.concat(zeros), "int8"),
        None if seconds[0] is None else xp.tile(seconds[0], (len(codes),)),
    )


def encode(groups: Array, fit: Fit, grid: Grid, algorithm: Algorithm, shape: Shape) -> Array:
    """The codes of a matrix of this shape."""
    return from_groups(grid.number.encode(_round(groups, fit, grid, algorithm)), grid, shape)


def _follows_paddle(grid: Grid, algorithm: Algorithm) -> bool:
    is_symmetric_integer = grid.number.is_integer and not grid.zero_point
    return algorithm == "rtn" and is_symmetric_integer and grid.fit == "amax"


def _round(groups: Array, fit: Fit, grid: Grid, algorithm: Algorithm) -> Array:
    if not _follows_paddle(grid, algorithm):
        return snap(groups, fit, grid)
    # Paddle's rule, which FastDeploy's checkpoints follow: ties away from zero, a symmetric range.
    xp, scaled = namespace(groups), groups / fit.step
    whole = xp.trunc(scaled)
    return (whole + xp.trunc(2 * (scaled - whole))).clip(-grid.number.max, grid.number.max)
