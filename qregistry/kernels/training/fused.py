"""Launching the fused kernels, each only once it has matched the reference on this GPU."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from triton import JITFunction

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda import launch
from qregistry.kernels.dispatch import Candidate, Dispatcher, compare
from qregistry.kernels.runtime import Device, Runtime

from . import codec, triton_kernels
from .codec import TOP, PackedOperand
from .operands import Copy, CopyKind, Operand, Operands
from .params import Quantizer

Argument = Tensor | int | None
Result = Tensor | tuple | list | None


class Launches(Operands):
    """The fused kernels, unchecked. Nothing here waits for the device."""

    def __init__(self, runtime: Runtime, carrier: str, device: Device) -> None:
        super().__init__(runtime, carrier)
        self.device = device
        self.built: dict[tuple, launch.Launcher] = {}

    def quantize(
        self, matrix: Tensor, quantizer: Quantizer, kinds: Sequence[CopyKind], keys: list[int]
    ) -> list[Copy]:
        empty = self.runtime.empty
        rows, columns = matrix.shape
        height, width = quantizer.quant_tile_shape
        signed = quantizer.with_random_sign_mask
        rotated = quantizer.with_rht and kinds[1] is not None
        start = TOP if quantizer.pow_2_scales else 0.0
        row_amax = empty(matrix, (1,), "float32").fill_(start)
        column_amax = empty(matrix, (1,), "float32").fill_(start) if rotated else row_amax
        if not quantizer.pow_2_scales:
            amaxes = row_amax, column_amax if rotated else None
            flags = signed, quantizer.pow_2_second_scale
            self._launch(triton_kernels.measure, matrix, matrix, *amaxes, rows, columns, *flags)

        flipped = codec.flipped_width(rows, quantizer)
        copies, outputs = list[Copy](), list[Argument]()
        matrices = (rows, columns, row_amax), (columns, flipped, column_amax)
        for kind, (r, c, amax), key in zip(kinds, matrices, keys, strict=True):
            out = scales = None
            if kind == "packed":
                out = empty(matrix, (r, ceil_div(c, 2)), "uint8")
                scales = empty(matrix, (ceil_div(r, height) * height, ceil_div(c, width)), "uint8")
                copies.append(PackedOperand(out, scales, amax))
            elif kind == "operand":
                out = empty(matrix, (r, c), self.carrier)
                copies.append(Operand(out, amax))
            else:
                copies.append(None)
            outputs += [out, scales, amax, ceil_div(c, 2), key]
        constants = height, width, quantizer.stochastic_rounding, rotated, signed
        arguments = matrix, rows, columns, flipped, *outputs, *constants
        self._launch(triton_kernels.quantize, matrix, *arguments)
        return copies

    def expand(self, packed: PackedOperand[Tensor], quantizer: Quantizer, columns: int) -> Operand:
        rows, pairs = packed.codes.shape
        out = self.runtime.empty(packed.codes, (rows, columns), self.carrier)
        width = quantizer.quant_tile_shape[1]
        self._launch(triton_kernels.expand, out, *packed[:2], out, rows, columns, pairs, width)
        return Operand(out, packed.amax)

    def finish(self, sums: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
        out = sums if dtype == self.carrier else self.runtime.empty(sums, tuple(sums.shape), dtype)
        self._launch(triton_kernels.finish, out, sums, a, b, bias, out, *out.shape)
        return out

    def _launch(self, kernel: JITFunction, matrix: Tensor, *arguments: Argument) -> None:
        """One program per tile of a matrix, compiled for the arguments' types and alignment."""
        types, constants, values = {}, {}, []
        for param, value in zip(kernel.params, arguments, strict=True):
            if value is None or param.is_constexpr:
                constants[param.name] = value
            elif isinstance(value, int):
                types[param.name] = "i32" if value % 16 or "KEY" in param.name else "i32:16"
                values.append(value)
            else:
                values.append(value.data_ptr())
                types[param.name] = launch.pointer(self.runtime.dtype(value), values[-1] % 16 == 0)
        key = kernel.__name__, *types.values(), *constants.items()
        if key not in self.built:
            program = launch.Program(kernel, types, constants, num_warps=4, enable_fp_fusion=False)
            self.built[key] = launch.build(program, self.device)
        down, across = (ceil_div(size, triton_kernels.TILE.value) for size in matrix.shape)
        self.built[key]((down * across, 1, 1), self.runtime.stream(self.device), *values)


class FusedOperands(Operands):
    """Each step is fused if it gave the reference's bits on a sample.

    A sample's sides leave the same remainders as the real ones, so the same code is compiled.
    """

    def __init__(self, runtime: Runtime, carrier: str, device: Device) -> None:
        super().__init__(runtime, carrier)
        self.fused = Launches(runtime, carrier, device)
        self.reference = Operands(runtime, carrier)
        self.steps = Dispatcher[Operands]("training")

    def quantize(
        self, matrix: Tensor, quantizer: Quantizer, kinds: Sequence[CopyKind], keys: list[int]
    ) -> list[Copy]:
        dtype, shape = self.runtime.dtype(matrix), _small(*matrix.shape)

        def trial(kernel: Operands, like: Tensor) -> Result:
            return kernel.quantize(
                self._sample(like, shape, dtype), quantizer, kinds, codec.keys(0)
            )

        kernel = self._choose(("quantize", shape, dtype, quantizer, *kinds), trial, matrix)
        return kernel.quantize(matrix, quantizer, kinds, keys)

    def expand(self, packed: PackedOperand[Tensor], quantizer: Quantizer, columns: int) -> Operand:
        shape = _small(packed.codes.shape[0], columns)

        def trial(kernel: Operands, like: Tensor) -> Result:
            sample = (self.runtime.tensor(a, like) for a in codec.encode(_values(shape), quantizer))
            return kernel.expand(PackedOperand(*sample), quantizer, shape[1])

        kernel = self._choose(("expand", shape, quantizer), trial, packed.amax)
        return kernel.expand(packed, quantizer, columns)

    def finish(self, sums: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
        shape, bias_dtype = _small(*sums.shape), None if bias is None else self.runtime.dtype(bias)

        def trial(kernel: Operands, like: Tensor) -> Result:
            amax = self.runtime.tensor(np.array([2000], np.float32), like)
            offsets = self._sample(like, shape[1:], bias_dtype) if bias_dtype else None
            return kernel.finish(
                self._sample(like, shape, self.carrier), amax, amax, offsets, dtype
            )

        kernel = self._choose(("finish", shape, bias_dtype, dtype), trial, a)
        return kernel.finish(sums, a, b, bias, dtype)

    def _choose(
        self, key: tuple, trial: Callable[[Operands, Tensor], Result], like: Tensor
    ) -> Operands:
        def check(fused: Operands) -> None:
            expected = self._arrays(trial(self.reference, self.runtime.empty(like, (1,)).cpu()))
            for pair in zip(self._arrays(trial(fused, like)), expected, strict=True):
                compare("results", *pair)

        fused = Candidate[Operands](f"fused {key[0]}", lambda: self.fused, check=check)
        reference = Candidate("reference", lambda: self.reference)
        return self.steps.choose(key, (fused, reference), self.fused.device, self.runtime)

    def _sample(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.runtime.tensor(_values(shape), like, dtype)

    def _arrays(self, result: Result) -> Iterator[np.ndarray]:
        if isinstance(result, list | tuple):
            for part in result:
                yield from self._arrays(part)
        elif result is not None:
            yield self.runtime.to_floats(result)


def _small(*shape: int) -> tuple[int, ...]:
    """A shape of more than one tile, whose sides and their halves are as aligned as these."""
    return tuple(96 + size % 32 for size in shape)


def _values(shape: tuple[int, ...]) -> np.ndarray:
    """Few bits over a wide range, so that the transform's sums are exact in any order."""
    rng = np.random.default_rng(0)
    return np.ldexp(rng.integers(-127, 128, shape), rng.integers(-8, 0, shape)).astype(np.float32)
