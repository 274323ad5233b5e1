"""Quantizing a framework's tensors into the operands of its own matmul."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from qregistry.base.arrays import Tensor, cast
from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.dispatch import Candidate, Dispatcher
from qregistry.kernels.runtime import Device, Runtime

from . import codec
from .codec import TOP, PackedOperand
from .params import Quantizer


class Operand(NamedTuple):
    """A matrix `values * amax / 2688`. Leaving that factor out keeps `values` exact in bfloat16."""

    values: Tensor
    amax: Tensor


CopyKind: TypeAlias = Literal["operand", "packed"] | None
Copy: TypeAlias = Operand | PackedOperand[Tensor] | None


class Operands:
    """Plain array operations: the path of a CPU, and the oracle and base of the fused kernels.

    Attributes:
        carrier: The type in which operands are multiplied.
    """

    def __init__(self, runtime: Runtime, carrier: str) -> None:
        self.runtime = runtime
        self.carrier = carrier

    def quantize(
        self, matrix: Tensor, quantizer: Quantizer, kinds: Sequence[CopyKind], keys: list[int]
    ) -> list[Copy]:
        """The rowwise and the columnwise copy of a contiguous matrix, each of its kind."""
        runtime, copies = self.runtime, list[Copy]()
        for flipped, (kind, key) in enumerate(zip(kinds, keys, strict=True)):
            if kind is None:
                copies.append(None)
                continue
            values = runtime.array(matrix)
            values = codec.flip(values, quantizer) if flipped else values
            arrays = codec.encode(values, quantizer, key)
            packed = PackedOperand(*(runtime.tensor(array, matrix) for array in arrays))
            kept = kind == "packed"
            copies.append(packed if kept else self.expand(packed, quantizer, values.shape[1]))
        return copies

    def expand(self, packed: PackedOperand[Tensor], quantizer: Quantizer, columns: int) -> Operand:
        values = codec.expand(PackedOperand(*map(self.runtime.array, packed)), quantizer, columns)
        return Operand(self.runtime.tensor(values, packed.codes, self.carrier), packed.amax)

    def unquantized(self, matrix: Tensor) -> Operand:
        values = self.runtime.tensor(self.runtime.array(matrix), matrix, self.carrier)
        return Operand(values, self.runtime.empty(matrix, (1,), "float32").fill_(TOP))

    def multiply(self, a: Operand, b: Operand, bias: Tensor | None, dtype: str) -> Tensor:
        """`a @ b.T + bias`."""
        sums = self.runtime.empty(a.values, (a.values.shape[0], b.values.shape[0]))
        self.runtime.matmul(a.values, b.values, None, sums)
        return self.finish(sums, a.amax, b.amax, bias, dtype)

    @codec.quietly
    def finish(self, sums: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
        array = self.runtime.array
        result = cast(array(sums), "float32") * ((array(a) / TOP) * (array(b) / TOP))
        if bias is not None:
            result += cast(array(bias), "float32")
        return self.runtime.tensor(result, sums, dtype)


_operands = Dispatcher[Operands]("training")


def operands_for(runtime: Runtime, device: Device, dtype: str) -> Operands:
    """The fastest way for activations of this type on this device."""
    # Never float16: the sums lack their factor, and would overflow it.
    carrier = "float32" if device.type == "cpu" or dtype == "float32" else "bfloat16"
    candidates = [Candidate("reference", partial(Operands, runtime, carrier))]
    if device.type != "cpu":
        fused = partial(_fused, runtime, carrier, device)
        candidates.insert(0, Candidate("triton", fused, cuda_refusal(device)))
    return _operands.choose((runtime, device, carrier), candidates, device, runtime)


def _fused(runtime: Runtime, carrier: str, device: Device) -> Operands:
    from .fused import FusedOperands

    return FusedOperands(runtime, carrier, device)
