"""What a quantized layer is, as frozen data."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError, unknown_choice

from .elements import ELEMENTS, SCALE_CARRIERS, Element, table_of

Shape = tuple[int, int]  # (outputs N, inputs K)
Algorithm = Literal["search", "rtn"]

TENSOR = (-1, -1)
ROW = (1, -1)  # per channel for a weight, per token for an input


@dataclass(frozen=True)
class Grid:
    """How one operand, a weight or an input, is quantized: `(code - zero) * scale * second`.

    Attributes:
        element: A key of `ELEMENTS`, such as `int4`, `e4m3` or `nf4`; or a name for `table`.
        group: Rows and columns that share a scale; -1 is the whole axis.
        scale: The scales' type. `model` stands for the float weight's own 16-bit type.
        second_scale: A float32 factor over all scales, as in NVFP4.
        zero_point: Integer zero points, one per scale.
        static: For inputs: the scale (the second scale, if there is one) is stored.
        fit: How a symmetric scale follows from the largest magnitude. `amax` maps it to the
            largest code; `range` to half the codes' range (127.5 for int8); `mx` takes its
            exponent, as compressed-tensors does for MXFP4 and MXFP8.
        table: For weights: the values of the 16 codes of an element type of one's own.
    """

    element: str
    group: tuple[int, int] = ROW
    scale: str = "float32"
    second_scale: bool = False
    zero_point: bool = False
    static: bool = False
    fit: Literal["amax", "range", "mx"] = "amax"
    table: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", tuple(self.group))
        object.__setattr__(self, "table", tuple(map(float, self.table)))
        if self.table and (self.element in ELEMENTS or not self.element.isidentifier()):
            raise QuantizationError(f"a table needs a word of its own as a name: {self.element!r}")
        if not self.table and self.element not in ELEMENTS:
            raise unknown_choice("element type", self.element, ELEMENTS)
        if self.scale not in (*SCALE_CARRIERS, "model"):
            raise unknown_choice("scale type", self.scale, (*SCALE_CARRIERS, "model"))
        if len(self.group) != 2 or any(size < 1 and size != -1 for size in self.group):
            raise QuantizationError(f"group sizes are positive, or -1; got {self.group}")
        if self.zero_point and self.number.is_float:
            raise QuantizationError(f"{self.element} is a float type and takes no zero point")
        if self.number.levels and (self.zero_point or self.fit != "amax"):
            raise QuantizationError(f"{self.element} is a table and takes no zero point or fit")

    @property
    def number(self) -> Element:
        return table_of(self.element, self.table) if self.table else ELEMENTS[self.element]

    def group_shape(self, shape: Shape) -> Shape:
        """The group, with no side longer than the matrix."""
        rows, columns = (
            max(size, 1) if side == -1 else min(side, max(size, 1))
            for side, size in zip(self.group, shape, strict=True)
        )
        return rows, columns

    def scale_shape(self, shape: Shape) -> Shape:
        rows, columns = self.group_shape(shape)
        return ceil_div(shape[0], rows), ceil_div(shape[1], columns)

    def describe(self, row: str) -> str:
        rows, columns = self.group
        span = f"group {columns}" if rows == 1 else f"block {rows}x{columns}"
        words = [self.element, {TENSOR: "per tensor", ROW: f"per {row}"}.get(self.group, span)]
        if self.scale in ("e4m3", "e8m0"):
            words.append(f"{self.scale} scales")
        if self.zero_point:
            words.append("zero points")
        if self.static:
            words.append("static")
        return " ".join(words)


@dataclass(frozen=True)
class Scheme:
    """How a layer is quantized.

    An input is multiplied by the column scale, rotated, then quantized, in that order.

    Attributes:
        weight: The weight's grid.
        input: The input's grid; None leaves inputs in float.
        column_scale: Inputs are multiplied by one factor per column (AWQ, SmoothQuant).
        permuted: Each column names its own group (GPTQ's activation order).
        hadamard: Block size of an orthonormal Hadamard rotation along K, or 0.
        algorithm: How a float weight's scales are chosen: by `search`, or from its extremes.
    """

    weight: Grid
    input: Grid | None = None
    column_scale: bool = False
    permuted: bool = False
    hadamard: int = 0
    algorithm: Algorithm = "search"

    def __post_init__(self) -> None:
        if self.hadamard < 0 or self.hadamard & (self.hadamard - 1):
            raise QuantizationError(f"a Hadamard block is a power of two; got {self.hadamard}")
        if self.input and self.input.number.levels:
            raise QuantizationError(f"{self.input.element} is a table, which only weights may use")
        if self.input and self.input.group[0] != 1 and not self.input.static:
            raise QuantizationError(
                "dynamic input scales cannot span tokens; use a group of (1, n)"
            )

    def with_weight(self, **changes: Any) -> "Scheme":
        return replace(self, weight=replace(self.weight, **changes))

    def for_dtype(self, dtype: str) -> "Scheme":
        """Settle `model` scales for a float weight of this type."""
        if self.weight.scale != "model":
            return self
        # Short scales cost no accuracy, and a float32 copy of a model then gets its codes.
        narrow = dtype == "float32" and self.algorithm == "search"
        return self.with_weight(scale="bfloat16" if narrow else dtype)

    def dynamic(self) -> "Scheme":
        """The nearest scheme that needs no calibration."""
        inputs = self.input
        if inputs and inputs.static:
            inputs = replace(inputs, static=False, group=(1, inputs.group[1]))
        return replace(self, input=inputs, column_scale=False, permuted=False)

    def to_dict(self) -> dict[str, Any]:
        """An empty `table` is left out, so that readers which know of none take the rest."""
        return asdict(self, dict_factory=lambda items: {k: v for k, v in items if v != ()})

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Scheme":
        grids: Any = {key: fields.get(key) and Grid(**fields[key]) for key in ("weight", "input")}
        return cls(**fields | grids)

    def __str__(self) -> str:
        parts = [self.weight.describe("channel")]
        if self.permuted:
            parts.append("activation order")
        if self.column_scale:
            parts.append("column scales")
        if self.hadamard:
            parts.append(f"Hadamard {self.hadamard}")
        if self.input:
            parts.append(f"inputs {self.input.describe('token')}")
        return ", ".join(parts)


CacheType = Literal[
    "int8", "int8_zp", "int4_zp", "float8_e4m3fn", "float8_e4m3fn_zp", "block_wise_fp8"
]


@dataclass(frozen=True)
class CacheScheme:
    """How keys and values are stored, in FastDeploy's terms."""

    type: CacheType
    per_channel: bool = False

    @classmethod
    def of(cls, name: str, per_channel: bool = False, zero_point: bool = False) -> "CacheScheme":
        """From FastDeploy's three options, in which a zero point has two spellings."""
        full = f"{name}_zp" if zero_point and not name.endswith("_zp") else name
        for known in get_args(CacheType):
            if known == full:
                return cls(known, per_channel or known == "int4_zp")
        raise QuantizationError(f"a {name} cache has no zero point")

    @property
    def number(self) -> Element:
        return ELEMENTS[self.type[:4] if self.type.startswith("int") else "e4m3"]

    @property
    def zero_point(self) -> bool:
        return self.type.endswith("_zp")

    def __str__(self) -> str:
        return f"{self.type} per {'channel' if self.per_channel else 'head'}"


NVFP4 = Grid("e2m1", (1, 16), "e4m3", second_scale=True)
MXFP4 = Grid("e2m1", (1, 32), "e8m0")
MXFP8 = Grid("e4m3", (1, 32), "e8m0")
