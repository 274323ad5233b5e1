"""Which layers the integer kernel takes. It imports no compiler."""

from qregistry.base.arrays import FLOATS
from qregistry.kernels.cpu import host
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.numerics.scheme import Grid

GROUPS = 16, 32, 64, 128


def has_integer_matmul(spec: MatmulSpec) -> bool:
    """Whether this processor multiplies the layer's codes by its quantized inputs as integers."""
    weight, inputs = spec.layout.scheme.weight, spec.input_grid
    return (
        inputs is not None
        and _takes_weights(weight)
        and _takes_inputs(spec, inputs)
        and {"+avx2", "+fma", "+f16c"} <= set(host.features())
    )


def input_group(grid: Grid, columns: int) -> int:
    """The columns that share an input's scale, or 0 where all do."""
    return 0 if grid.static or not 0 < grid.group[1] < columns else grid.group[1]


def _takes_weights(grid: Grid) -> bool:
    """Less their zero points, the codes must fit in a byte."""
    fits = grid.number.bits <= (7 if grid.zero_point else 8)
    return grid.number.is_integer and fits and grid.scale in FLOATS and not grid.second_scale


def _takes_inputs(spec: MatmulSpec, grid: Grid) -> bool:
    if grid.element != "int8" or grid.zero_point or grid.second_scale:
        return False
    if grid.static:
        return True
    group = input_group(grid, spec.layout.k)
    # Groups are of stored columns, which a scheme that names its own does not mean.
    reordered = spec.layout.gathered and spec.layout.scheme.input is not None
    fits = not group or (group in GROUPS and not reordered)
    return fits and grid.scale == "float32" and grid.fit in ("amax", "range")
