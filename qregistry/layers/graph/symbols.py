"""Writing a graph as arithmetic. Operators have ONNX's names and meanings, on any framework."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

Operand: TypeAlias = "Symbol | np.ndarray | float"


class Operator(Protocol):
    """Adds a node to a framework's graph, and gives its result: for `TopK`, the indices.

    Inputs are the graph's own values, or numpy constants. `Cast` takes the name of a type.
    """

    def __call__(self, kind: str, /, *inputs: object, **attributes: object) -> object: ...


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value in a graph. Constants take the type of the symbol that they meet."""

    operator: Operator
    value: object
    dtype: str

    def apply(self, kind: str, *others: Operand, **attributes: object) -> "Symbol":
        inputs = [
            each.value if isinstance(each, Symbol) else np.asarray(each, self.dtype)
            for each in others
        ]
        return self._node(self.dtype, kind, self.value, *inputs, **attributes)

    def __add__(self, other: Operand) -> "Symbol":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Symbol":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Symbol":
        return self.apply("Mul", other)

    def __floordiv__(self, other: Operand) -> "Symbol":
        """Only for integers that are not negative."""
        return self.apply("Div", other)

    def __mod__(self, other: Operand) -> "Symbol":
        return self.apply("Mod", other)

    def __matmul__(self, other: "Symbol") -> "Symbol":
        return self.apply("MatMul", other)

    def cast(self, dtype: str) -> "Symbol":
        return self if dtype == self.dtype else self._node(dtype, "Cast", self.value, to=dtype)

    def reshape(self, *shape: int) -> "Symbol":
        return self._node(self.dtype, "Reshape", self.value, _integers(*shape))

    def transpose(self, *order: int) -> "Symbol":
        return self.apply("Transpose", perm=list(order))

    def slice(self, start: int, stop: int, axis: int) -> "Symbol":
        return self._node(self.dtype, "Slice", self.value, *map(_integers, (start, stop, axis)))

    def take(self, index: "Symbol", axis: int) -> "Symbol":
        """The index has one axis."""
        return self.apply("Gather", index, axis=axis)

    def sum(self, axis: int) -> "Symbol":
        """The axis stays, with length 1."""
        return self._node(self.dtype, "ReduceSum", self.value, _integers(axis))

    def cumsum(self, axis: int) -> "Symbol":
        return self._node(self.dtype, "CumSum", self.value, np.array(axis, np.int64))

    def equals(self, other: Operand) -> "Symbol":
        """Ones and zeros."""
        return self._node(self.dtype, "Cast", self.apply("Equal", other).value, to=self.dtype)

    def largest(self, count: Operand) -> "Symbol":
        """Where int64 values are largest along the last axis, in descending order."""
        return self.apply("TopK", count)

    def length(self) -> "Symbol":
        """That of the first axis, as int64 [1]."""
        return self._node("int64", "Shape", self.value).slice(0, 1, 0)

    def constant(self, values: np.ndarray) -> "Symbol":
        return self._node(values.dtype.name, "Identity", values)

    def arange(self, stop: int) -> "Symbol":
        return self._node("int64", "Range", *(np.array(each, np.int64) for each in (0, stop, 1)))

    def _node(self, dtype: str, kind: str, *inputs: object, **attributes: object) -> "Symbol":
        return Symbol(self.operator, self.operator(kind, *inputs, **attributes), dtype)


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
