"""Dividing a matmul among threads. A task is one band of input rows times one tile of weights."""

import numpy as np
from numba import njit

from qregistry.kernels.cpu.memory import ITEM_SIZES, address_of, narrow, view, widen
from qregistry.layout import TILE

TILE_COST = 6  # reading a tile takes about as long as multiplying it by this many rows


@njit
def sort_rows(s: np.record, experts: int, rows: int, y: int) -> tuple[np.ndarray, np.ndarray]:
    """Output rows sorted by expert, and (expert, start, stop) of each band of them."""
    owners = view(experts, rows, np.int32) if experts else np.zeros(rows, np.int32)
    count = max(s.experts, 1)
    ends = np.zeros(count + 1, np.int64)
    for row in range(rows):
        if 0 <= owners[row] < count:
            ends[owners[row] + 1] += 1
        else:
            narrow(np.zeros(s.n, np.float32), y, row * s.n, s.y_type)
    bands, found = np.empty((rows, 3), np.int64), 0
    for expert in range(count):
        ends[expert + 1] += ends[expert]
        for start in range(ends[expert], ends[expert + 1], s.band):
            bands[found, 0], bands[found, 1] = expert, start
            bands[found, 2] = min(start + s.band, ends[expert + 1])
            found += 1
    order = np.empty(rows, np.int64)
    for row in range(rows):
        if 0 <= owners[row] < count:
            order[ends[owners[row]]] = row
            ends[owners[row]] += 1
    return order[: ends[count]], bands[:found]


@njit
def _first_task(bands: np.ndarray, tiles: int, part: int, parts: int) -> int:
    total = bands[-1, 2] + TILE_COST * len(bands)
    work = total * tiles * part // parts
    for band in range(len(bands)):
        cost = bands[band, 2] - bands[band, 1] + TILE_COST
        if work < cost * tiles:
            return band * tiles + work // cost
        work -= cost * tiles
    return len(bands) * tiles


@njit
def share(bands: np.ndarray, tiles: int, part: int, parts: int) -> tuple[int, int]:
    """The range of one thread's tasks. Bands differ in height, so threads get equal work."""
    if not len(bands):
        return 0, 0
    return _first_task(bands, tiles, part, parts), _first_task(bands, tiles, part + 1, parts)


@njit
def destination(
    s: np.record, rows: np.ndarray, bias: int, expert: int, column: int, y: int, offsets: np.ndarray
) -> tuple:
    """A task's `outputs.Destination`. Its bias, if there is one, is put in `offsets`."""
    outputs, size = min(TILE, s.n - column), ITEM_SIZES[s.y_type]
    if bias:
        widen(bias, expert * s.n + column, s.y_type, offsets[:outputs])
    return address_of(rows), address_of(offsets), y + column * size, s.n * size, s.y_type, outputs
