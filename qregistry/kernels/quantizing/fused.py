"""Launching the quantizers' kernels on torch's or CuPy's arrays."""

import math

import triton
from array_api_compat import is_torch_array

from qregistry.base.arrays import Array, ceil_div, namespace
from qregistry.kernels.cuda import launch
from qregistry.kernels.cuda.grids import GridConstants
from qregistry.kernels.runtime import Device
from qregistry.numerics.quantizers.gptq import PANEL
from qregistry.numerics.quantizers.grid import Fit
from qregistry.numerics.quantizers.loops import Loops, Panel
from qregistry.numerics.quantizers.search import factors
from qregistry.numerics.scheme import Grid

from . import triton_kernels

SEARCH_THREADS = 128
PANEL_ROWS = 8  # for each warp: few, so that 4,096 rows fill a GPU


class FusedLoops(Loops):
    """One launch for each loop, unchecked. A search needs a grid that has `factors` to try."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def search(
        self, groups: Array, grid: Grid, second: Array | None, importance: Array | None
    ) -> Fit:
        xp = namespace(groups)
        size, rows, columns = groups.shape
        scales = _dense(xp.empty_like(groups[0]))
        zeros = xp.empty_like(scales) if grid.zero_point else None
        count = rows * columns
        candidates = triton.next_power_of_2(1 + len(factors(grid)))
        block = SEARCH_THREADS // candidates
        per_second = count if second is None else count // len(second)
        self._launch(
            triton_kernels.search,
            ceil_div(count, block),
            [groups, second, importance, scales, zeros],
            [size, count, per_second, 1 if importance is None else math.prod(importance.shape[1:])],
            {
                "F": GridConstants.of(grid),
                "FACTORS": factors(grid),
                "CANDIDATES": candidates,
                "BLOCK": block,
            },
            SEARCH_THREADS // 32,
        )
        return Fit(scales, zeros, second)

    def round_panel(self, panel: Panel, fit: Fit, grid: Grid) -> None:
        width, n = panel.columns.shape
        self._launch(
            triton_kernels.round_panel,
            ceil_div(n, PANEL_ROWS),
            [*panel, fit.step, fit.zero],
            [width, n],
            {"F": GridConstants.of(grid), "PANEL": PANEL, "BLOCK": PANEL_ROWS},
            1,
        )

    def _launch(
        self,
        kernel: triton.JITFunction,
        programs: int,
        arrays: list[Array | None],
        sizes: list[int],
        constants: dict[str, object],
        warps: int,
    ) -> None:
        """A kernel's parameters are its float32 arrays, then its sizes, then its constants."""
        named = dict(zip(kernel.arg_names, arrays, strict=False))
        given = {name: _dense(array) for name, array in named.items() if array is not None}
        absent = {name: None for name in named if name not in given}
        types = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(given, "*fp32")
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}
        program = launch.Program(kernel, types, constants | absent, **options)
        addresses = map(_address, given.values())
        stream = _stream(given[kernel.arg_names[0]])
        launch.build(program, self.device)((programs, 1, 1), stream, *addresses, *sizes)


def _dense(array: Array) -> Array:
    return (
        array.contiguous() if is_torch_array(array) else namespace(array).ascontiguousarray(array)
    )


def _address(array: Array) -> int:
    if is_torch_array(array):
        return array.data_ptr()
    return array.data.ptr  # type: ignore[attr-defined]  # CuPy's


def _stream(array: Array) -> int:
    """The stream of the array's own library, which for CuPy is not Paddle's."""
    cuda = namespace(array).cuda
    if is_torch_array(array):
        return cuda.current_stream(array.device).cuda_stream
    return cuda.get_current_stream().ptr
