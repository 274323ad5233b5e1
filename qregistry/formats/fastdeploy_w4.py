"""FastDeploy's `w4a8` and `w4afp8` experts. They are read only: their conventions are unsettled."""

from dataclasses import dataclass, replace

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.numerics.scheme import TENSOR, Grid, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import FLOAT, Headers, StoredTensor, WeightFormat, matrix
from .codecs import AS_IS, SIGNED_NIBBLES, TRANSPOSED, Codec, fields, involution, shuffled, viewed
from .fastdeploy import BYTES, CODES, INPUT_SCALE, SCALE, Conventions, stream

_SIGN_MAGNITUDE = Codec(
    lambda a: np.where(a & 8, -1, 1).astype(np.int8) * (a & 7).view(np.int8),
    lambda a: (abs(a) + 8 * (a <= 0)).astype(np.uint8),
)


@dataclass(frozen=True, eq=False)
class PaddleW4(WeightFormat):
    said: Conventions
    name = "fastdeploy"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return "weight" not in headers and scheme.weight.element == "int4" and bool(scheme.input)

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        rows, n = matrix(headers, CODES)
        k = 2 * rows
        inputs = _inputs(scheme)
        self._need("expert_layout", '"plain" or "kernel"')
        if scheme.hadamard:
            self._need("hadamard_normalized", "true or false")
        if INPUT_SCALE in headers or inputs.element == "int8":
            inputs = replace(inputs, group=TENSOR, static=True)
        elif self._for_kernel:
            self._need("activation_bound", "448 or 440")
        scales = headers[SCALE].shape if SCALE in headers else ()
        groups = scales[-1] if len(scales) > 1 else 1
        if self._for_kernel and (groups > 1 or k % 64 or n % 16):
            raise QuantizationError("kernel form is read per channel, in multiples of 16 x 64")
        grid = Grid("int4", (1, max(k // groups, 1) if groups > 1 else -1))
        return replace(scheme, weight=grid, input=inputs), (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        scales = AS_IS
        label = (k // 2, n)
        if not self._for_kernel:
            codes = viewed("int8", "uint8") | TRANSPOSED | fields(4, np.uint8, k) | SIGNED_NIBBLES
        elif _inputs(scheme).element == "int8":
            order = shuffled((-1, k // 64, 4, 2, 16, 2), (0, 2, 1, 3, 5, 4), shape)
            codes = stream(4, label) | order | SIGNED_NIBBLES
        else:
            high_first = involution(lambda a: a.reshape(-1, 2)[:, ::-1].reshape(-1))
            order = shuffled((-1, 32, 2), (0, 2, 1), shape)
            codes = stream(4, label) | high_first | order | _SIGN_MAGNITUDE
            scales = shuffled((-1, 8, 2), (0, 2, 1), (n, 1))
        out = [
            StoredTensor(CODES, "codes", BYTES, label, codes),
            StoredTensor(SCALE, "scales", FLOAT, scheme.weight.scale_shape(shape), scales),
        ]
        if _inputs(scheme).static:
            out.append(StoredTensor(INPUT_SCALE, "input_scale", FLOAT, (1,)))
        return out

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        """The file holds largest magnitudes, or in kernel form products of them, not steps."""
        weight = super().read(headers, scheme, shape)
        number = _inputs(scheme).number
        amax = weight.input_scale
        steps = weight.scales / 7
        if self._for_kernel:
            bound = number.max if amax is not None else self.said.activation_bound or 0
            steps = weight.scales * (bound / 512 if number.is_float else bound * 16)
            if amax is not None:
                steps = steps * amax
                with np.errstate(divide="ignore"):
                    amax = 1 / amax
        gain = 1 if self.said.hadamard_normalized else (scheme.hadamard or 1) ** 0.5
        input_scale = None if amax is None else amax / (number.max * gain)
        return replace(weight, scales=steps * gain, input_scale=input_scale)

    @property
    def _for_kernel(self) -> bool:
        return self.said.expert_layout == "kernel"

    def _need(self, option: str, values: str) -> None:
        if getattr(self.said, option) is None:
            raise QuantizationError(
                f"FastDeploy's files do not record {option}, and a guess may be wrong. "
                f"""State it: --quantization '{{"{option}": ...}}' with {values}"""
            )


def _inputs(scheme: Scheme) -> Grid:
    assert scheme.input is not None
    return scheme.input
