"""Dividing a matmul into parts. A task is one band of input rows times one tile of weights."""

import numpy as np
from numba import njit

from qregistry.kernels.cpu.memory import ITEM_SIZES, address_of, prefetch, view, widen
from qregistry.layout import TILE

from .records import setup_of

BLOCK_ROWS = 6  # that pass over a panel together; with its vectors, they fill the registers
TILE_COST = 6  # reading a tile takes about as long as multiplying it by this many rows
START_BYTES = 8192
STAGING_COST = 80  # quantizing a row takes about as long as multiplying it by this many outputs
SHARED_ROWS = 24  # every part stages fewer sooner than the parts can wait for each other
BIAS_SIZE = 4 * TILE


@njit
def row_groups(s: np.record, rows: int, parts: int) -> int:
    """Into how many runs of rows a dense integer matmul is cut, each for as many of the parts.

    Every run reads all the weights, and every part of a run needs all its inputs.
    """
    best, least = 1, np.inf
    for groups in range(1, parts + 1 if s.stage and not s.experts else 1):
        cost = TILE_COST * s.n * groups / parts + STAGING_COST * rows / groups
        if parts % groups == 0 and cost < least:
            best, least = groups, cost
    return best


@njit
def shares_inputs(s: np.record, rows: int, parts: int) -> bool:
    """Whether inputs are staged once for all. Two parts do it twice sooner than they trade them."""
    if not s.stage or s.experts or rows < SHARED_ROWS:
        return False
    return parts > 2 * row_groups(s, rows, parts)


@njit
def take_row_group(t: np.record) -> None:
    """Turn a task into the same part's task in its own run of rows."""
    s = setup_of(t)
    groups = row_groups(s, t.rows, t.parts)
    t.parts //= groups
    group, t.part = divmod(t.part, t.parts)
    start, stop = t.rows * group // groups, t.rows * (group + 1) // groups
    t.x += start * s.k * ITEM_SIZES[s.x_type]
    t.y += start * s.n * ITEM_SIZES[s.y_type]
    t.rows = stop - start


@njit
def sort_rows(t: np.record, memory: int) -> tuple[np.ndarray, np.ndarray]:
    """Output rows sorted by expert, and (expert, start, stop) of each band of them.

    The first part also clears the rows that name no expert.
    """
    s = setup_of(t)
    rows, count = t.rows, max(s.experts, 1)
    owners = view(t.experts, rows, np.int32)
    order = view(memory, rows, np.int64)
    bands = view(memory + 8 * rows, (rows, 3), np.int64)
    ends = view(memory + 32 * rows, count + 1, np.int64)
    ends[:] = 0
    size = s.n * ITEM_SIZES[s.y_type]
    for row in range(rows):
        owner = owners[row] if t.experts else 0
        if 0 <= owner < count:
            ends[owner + 1] += 1
        elif t.part == 0:
            view(t.y + row * size, size, np.int8)[:] = 0
    found = 0
    for expert in range(count):
        ends[expert + 1] += ends[expert]
        for start in range(ends[expert], ends[expert + 1], s.band):
            bands[found, 0], bands[found, 1] = expert, start
            bands[found, 2] = min(start + s.band, ends[expert + 1])
            found += 1
    for row in range(rows):
        owner = owners[row] if t.experts else 0
        if 0 <= owner < count:
            order[ends[owner]] = row
            ends[owner] += 1
    return order[: ends[count]], bands[:found]


@njit
def boundary(bands: np.ndarray, tiles: int, part: int, parts: int) -> tuple[int, int]:
    """Where a part begins: a task, and a row of its band. All parts get equal work."""
    total = bands[-1, 2] + TILE_COST * len(bands) if len(bands) else 0
    work = total * tiles * part // parts
    for band in range(len(bands)):
        height = bands[band, 2] - bands[band, 1]
        cost = height + TILE_COST
        if work < cost * tiles:
            row = work % cost * height // cost // BLOCK_ROWS * BLOCK_ROWS
            return band * tiles + work // cost, row
        work -= cost * tiles
    return len(bands) * tiles, 0


@njit
def share(bands: np.ndarray, tiles: int, part: int, parts: int) -> tuple[range, int, int]:
    """A part's tasks, the rows that it skips in the first, and those that it takes in the last."""
    first, skipped = boundary(bands, tiles, part, parts)
    last, taken = boundary(bands, tiles, part + 1, parts)
    if taken:
        return range(first, last + 1), skipped, taken
    return range(first, last), skipped, bands[-1, 2] if len(bands) else 0


@njit(inline="always")
def rows_of(band: np.ndarray, task: int, own: tuple[range, int, int]) -> tuple[int, int]:
    """The sorted rows of a task that are in a part's `share`."""
    tasks, skipped, taken = own
    start = band[1] + (skipped if task == tasks.start else 0)
    return start, min(band[2], band[1] + taken) if task == tasks.stop - 1 else band[2]


@njit
def begin(t: np.record, memory: int) -> tuple[np.ndarray, np.ndarray, int, tuple[range, int, int]]:
    """The sorted rows, their bands, the tiles of a weight, and this part's `share`.

    The part's first codes and scales are fetched, and arrive while it stages its inputs.
    """
    s = setup_of(t)
    order, bands = sort_rows(t, memory)
    tiles = -(-s.n // TILE)
    own = share(bands, tiles, t.part, t.parts)
    tasks = own[0]
    if tasks.start < tasks.stop:
        tile = bands[tasks.start // tiles, 0] * tiles + tasks.start % tiles
        prefetch(t.scales + tile * s.scales_size, min(s.scales_size, START_BYTES // 8))
        prefetch(t.zeros + tile * s.zeros_size, min(s.zeros_size, START_BYTES // 8))
        prefetch(t.codes + tile * s.codes_size, min(s.codes_size, START_BYTES))
    return order, bands, tiles, own


@njit
def destination(t: np.record, rows: np.ndarray, expert: int, column: int, offsets: int) -> tuple:
    """A task's `outputs.Destination`. Its bias is put at `offsets`."""
    s = setup_of(t)
    outputs, size = min(TILE, s.n - column), ITEM_SIZES[s.y_type]
    bias = view(offsets, TILE, np.float32)
    for i in range(TILE):
        bias[i] = 0
    if t.bias:
        widen(t.bias, expert * s.n + column, s.y_type, bias[:outputs])
    return address_of(rows), offsets, t.y + column * size, s.n * size, s.y_type, outputs
