"""Launching the fused kernels, each only once it has matched the plain path on this GPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda import launch
from qregistry.kernels.dispatch import Candidate, Dispatcher, KernelFailure
from qregistry.kernels.runtime import Device, Runtime

from . import codec, triton_kernels
from .codec import TOP, PackedOperand
from .operands import Copy, Form, Operand, Operands
from .params import Quantizer


class Launches(Operands):
    """The fused kernels, unchecked. Nothing here waits for the device."""

    def __init__(self, runtime: Runtime, carrier: str, device: Device) -> None:
        super().__init__(runtime, carrier)
        self.device = device
        self.built: dict[Hashable, Callable] = {}

    def quantize(
        self, matrix: Tensor, quantizer: Quantizer, forms: Sequence[Form], keys: list[int]
    ) -> list[Copy]:
        empty, (rows, columns) = self.runtime.empty, matrix.shape
        (height, width), signed = quantizer.quant_tile_shape, quantizer.with_random_sign_mask
        rotated, pow_2 = quantizer.with_rht and forms[1] is not None, quantizer.pow_2_second_scale
        start = TOP if quantizer.pow_2_scales else 0.0
        amaxes = [empty(matrix, (1,), "float32").fill_(start) for _ in range(1 + rotated)]
        if not quantizer.pow_2_scales:
            second = amaxes[1] if rotated else None
            arguments = matrix, amaxes[0], second, rows, columns, signed, pow_2
            self._launch(triton_kernels.measure, matrix, *arguments)

        flipped = codec.flipped_width(rows, quantizer)
        copies, outputs = list[Copy](), list[Any]()
        shapes = (rows, columns), (columns, flipped)
        for form, (r, c), amax, key in zip(forms, shapes, amaxes * 2, keys, strict=False):
            out = scales = None
            if form == "packed":
                out = empty(matrix, (r, ceil_div(c, 2)), "uint8")
                scales = empty(matrix, (ceil_div(r, height) * height, ceil_div(c, width)), "uint8")
                copies.append(PackedOperand(out, scales, amax))
            else:
                out = form and empty(matrix, (r, c), self.carrier)
                copies.append(form and Operand(out, amax))
            outputs += [out, scales, amax, ceil_div(c, 2), key]
        constants = height, width, quantizer.stochastic_rounding, rotated, signed
        self._launch(
            triton_kernels.quantize, matrix, matrix, rows, columns, flipped, *outputs, *constants
        )
        return copies

    def expand(self, packed: PackedOperand, quantizer: Quantizer, columns: int) -> Operand:
        rows, pairs = packed.codes.shape
        out = self.runtime.empty(packed.codes, (rows, columns), self.carrier)
        width = quantizer.quant_tile_shape[1]
        self._launch(triton_kernels.expand, out, *packed[:2], out, rows, columns, pairs, width)
        return Operand(out, packed.amax)

    def finish(self, sums: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
        out = sums if dtype == self.carrier else self.runtime.empty(sums, sums.shape, dtype)
        self._launch(triton_kernels.finish, out, sums, a, b, bias, out, *out.shape)
        return out

    def _launch(self, kernel: Any, matrix: Tensor, *arguments: Any) -> None:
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
        down, across = (ceil_div(side, triton_kernels.TILE.value) for side in matrix.shape)
        self.built[key]((down * across, 1, 1), self.runtime.stream(self.device), *values)


class FusedOperands(Operands):
    """Each step is fused if it gave the plain path's bits on a sample, and else is plain.

    A sample's sides leave the same remainders as the real ones, so the same code is compiled.
    """

    def __init__(self, runtime: Runtime, carrier: str, device: Device) -> None:
        super().__init__(runtime, carrier)
        self.fused, self.plain = Launches(runtime, carrier, device), Operands(runtime, carrier)
        self.steps = Dispatcher[Operands]("training")

    def quantize(
        self, matrix: Tensor, quantizer: Quantizer, forms: Sequence[Form], keys: list[int]
    ) -> list[Copy]:
        dtype, shape = self.runtime.dtype(matrix), _small(*matrix.shape)

        def trial(way: Operands, like: Tensor) -> Any:
            return way.quantize(self._sample(like, shape, dtype), quantizer, forms, codec.keys(0))

        way = self._choose(("quantize", shape, dtype, quantizer, *forms), trial, matrix)
        return way.quantize(matrix, quantizer, forms, keys)

    def expand(self, packed: PackedOperand, quantizer: Quantizer, columns: int) -> Operand:
        shape = _small(packed.codes.shape[0], columns)

        def trial(way: Operands, like: Tensor) -> Any:
            sample = (self.runtime.tensor(a, like) for a in codec.encode(_values(shape), quantizer))
            return way.expand(PackedOperand(*sample), quantizer, shape[1])

        way = self._choose(("expand", shape, quantizer), trial, packed.amax)
        return way.expand(packed, quantizer, columns)

    def finish(self, sums: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
        shape, bias_dtype = _small(*sums.shape), None if bias is None else self.runtime.dtype(bias)

        def trial(way: Operands, like: Tensor) -> Any:
            amax = self.runtime.tensor(np.array([2000], np.float32), like)
            offsets = bias_dtype and self._sample(like, shape[1:], bias_dtype)
            return way.finish(self._sample(like, shape, self.carrier), amax, amax, offsets, dtype)

        way = self._choose(("finish", shape, bias_dtype, dtype), trial, a)
        return way.finish(sums, a, b, bias, dtype)

    def _choose(
        self, key: tuple, trial: Callable[[Operands, Tensor], Any], like: Tensor
    ) -> Operands:
        def checked() -> Operands:
            expected = self._arrays(trial(self.plain, self.runtime.empty(like, (1,)).cpu()))
            if not all(map(np.array_equal, self._arrays(trial(self.fused, like)), expected)):
                raise KernelFailure("its results differ from the reference")
            return self.fused

        each = Candidate(f"fused {key[0]}", checked), Candidate("reference", lambda: self.plain)
        return self.steps.choose(key, each, self.fused.device, self.runtime)

    def _sample(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.runtime.tensor(_values(shape), like, dtype)

    def _arrays(self, result: Any) -> Iterator[np.ndarray]:
        if isinstance(result, list | tuple):
            for part in result:
                yield from self._arrays(part)
        elif result is not None:
            yield self.runtime.array(result.cpu()).astype(np.float32)


def _small(*shape: int) -> tuple[int, ...]:
    """A shape of more than one tile, whose sides and their halves are as aligned as these."""
    return tuple(96 + side % 32 for side in shape)


def _values(shape: tuple[int, ...]) -> np.ndarray:
    """Few bits over a wide range, so that the transform's sums are exact in any order."""
    rng = np.random.default_rng(0)
    return np.ldexp(rng.integers(-127, 128, shape), rng.integers(-8, 0, shape)).astype(np.float32)
