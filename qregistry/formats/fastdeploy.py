"""FastDeploy's Paddle checkpoints: weight-only integers, FP8, and 2-bit experts."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.base.options import Lower, Options
from qregistry.naming.names import ORDINARY, Layer
from qregistry.numerics.scheme import ROW, TENSOR, CacheScheme, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import (
    FLOAT,
    FP8,
    Headers,
    StoredTensor,
    WeightFormat,
    matrix,
    scale_tensor,
    with_scale_type,
)
from .checkpoint_format import (
    Block,
    CacheArrays,
    CheckpointFormat,
    Inventory,
    Schemes,
    commonest,
    require_fit,
    shape_of,
)
from .codecs import TRANSPOSED, Codec, fields, involution, offset, reshaped, shuffled, times, viewed

BYTES = ("int8", "uint8")
CODES = "quant_weight"
SCALE = "weight_scale"
INPUT_SCALE = "activation_scale"


class Conventions(Options):
    """What FastDeploy's files do not record, so that the user may have to say it.

    Attributes:
        arch: The GPU generation that weight-only codes were interleaved for; only 70 differs.
        expert_layout: Whether `w4a8` and `w4afp8` experts are in `plain` or `kernel` form.
        hadamard_normalized: Whether their `down_proj` expects an orthonormal rotation.
        activation_bound: 448 or 440, folded into kernel-form `w4afp8` scales of dynamic inputs.
    """

    arch: Literal[70, 75, 80, 86, 89, 90, 100] = 80
    expert_layout: Annotated[Literal["plain", "kernel"] | None, Lower] = None
    hadamard_normalized: bool | None = None
    activation_bound: Literal[440, 448] | None = None


def stream(bits: int, stored: Shape) -> Codec:
    """Bytes of any shape to one flat run of unsigned fields."""
    count = stored[0] * stored[1] * 8 // bits
    return viewed("int8", "uint8") | reshaped(stored, (-1,)) | fields(bits, np.uint8, count)


@dataclass(frozen=True)
class PaddleWeightOnly(WeightFormat):
    """The output of `paddle.nn.quant.weight_quantize`. Its shape is only a label."""

    arch: int = 80
    name = "fastdeploy"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        is_weight_only = scheme.weight.element in ("int4", "int8") and not scheme.input
        return is_weight_only and "weight" not in headers

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        rows, k = matrix(headers, CODES)
        n = rows * 8 // scheme.weight.number.bits
        if k % 64 or n % 16:
            raise QuantizationError(f"Paddle packs multiples of 16 x 64 weights, not {n} x {k}")
        scales = headers[SCALE].shape if SCALE in headers else ()
        if len(scales) == 2 and scales[0] > 1:
            scheme = scheme.with_weight(group=(1, 64 if scales[0] == k // 64 else 128))
        return with_scale_type(scheme, headers, SCALE), (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        bits = scheme.weight.number.bits
        ways = 16 // bits
        label = n * bits // 8, k
        if self.arch == 70:
            order = shuffled((k, -1, 2, ways), (1, 3, 2, 0), shape)
        else:
            order = shuffled((-1, k // 64, ways, 8 // ways, 8, ways), (0, 2, 1, 3, 5, 4), shape)
        groups = scheme.weight.scale_shape(shape)[1]
        scales = (n,) if scheme.weight.group[1] == -1 else (groups, n)
        codec = stream(bits, label) | order | offset(1 << bits - 1)
        return [
            StoredTensor(CODES, "codes", BYTES, label, codec),
            scale_tensor(SCALE, scheme, scales, TRANSPOSED),
        ]


class PaddleFP8(WeightFormat):
    """[in, out] bytes. A rotated layer's scales are those of an unnormalized Hadamard matrix."""

    name = "fastdeploy"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return "weight" not in headers and scheme.weight.element == "e4m3"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        k, n = matrix(headers, CODES)
        return scheme, (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        gain = (scheme.hadamard or 1) ** 0.5
        scales = scheme.weight.scale_shape(shape)[::-1]
        codec = viewed("int8", "uint8") | TRANSPOSED
        out = [
            StoredTensor(CODES, "codes", (*BYTES, FP8), shape[::-1], codec),
            StoredTensor(SCALE, "scales", FLOAT, scales, TRANSPOSED | times(gain)),
        ]
        if scheme.input and scheme.input.static:
            out.append(StoredTensor(INPUT_SCALE, "input_scale", FLOAT, (1,), times(1 / gain)))
        return out


class PaddleCCQ(WeightFormat):
    """2-bit convolutional codes. A byte holds two 4-bit group scales, the first on top."""

    name = "fastdeploy"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return scheme.weight.element == "ccq"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        rows, n = matrix(headers, CODES)
        if rows % 32:
            raise QuantizationError(f"2-bit weights have a multiple of 128 inputs, not {4 * rows}")
        return scheme, (n, 4 * rows)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        swapped = involution(lambda a: a << 4 | a >> 4)
        whole = Codec(lambda a: a, lambda a: a.astype(np.uint8))
        scales = TRANSPOSED | swapped | fields(4, np.uint8, k // 64) | whole
        return [
            StoredTensor(CODES, "codes", "uint8", (k // 4, n), TRANSPOSED),
            StoredTensor(SCALE, "scales", "uint8", (k // 128, n), scales),
            StoredTensor("super_scales", "second_scale", FLOAT, (n,)),
            StoredTensor("code_scale", lambda w: w.arrays()["code_map"][:, 0], FLOAT, (n,)),
            StoredTensor("code_zp", lambda w: w.arrays()["code_map"][:, 1], FLOAT, (n,)),
        ]

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        columns = [headers[name].read().reshape(-1) for name in ("code_scale", "code_zp")]
        code_map = np.stack(columns, axis=1).astype(np.float32)
        return replace(super().read(headers, scheme, shape), code_map=code_map)


class FastDeployFormat(CheckpointFormat):
    markers = (CODES, SCALE)
    other_suffixes = (INPUT_SCALE,)  # KV scales have this name too
    default_for = ("wint2",)
    kinds = (*ORDINARY, "unknown")
    cache_alone = transposed_layers = paddle_layout = True

    def weight_format(self, scheme: Scheme) -> WeightFormat:
        special = {"e4m3": PaddleFP8(), "ccq": PaddleCCQ()}
        return special.get(scheme.weight.element, PaddleWeightOnly())

    def options(self, schemes: Schemes) -> Block:
        if all(scheme.weight.group == TENSOR for scheme in schemes.values()):
            return {"hadamard_block_size": 32}
        return {"group_size": -1, "symmetric": True, "algorithm": "rtn"}

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        grid = scheme.weight
        n, k = shape_of(layer)
        require_fit(layer.kind != "image_expert", layer, scheme, "no experts for image tokens")
        if grid.element == "e4m3":
            is_calibrated = scheme.input and scheme.input.static
            fits = grid.group != TENSOR or (is_calibrated and scheme.hadamard == 32)
            require_fit(fits, layer, scheme, "FP8 per tensor only if calibrated and rotated by 32")
            known = grid.group in (TENSOR, (128, 128))
            require_fit(known, layer, scheme, "FP8 per tensor or in blocks of 128 x 128")
            return scheme if grid.scale == "e8m0" else scheme.with_weight(scale="float32")
        if grid.element == "ccq":
            require_fit(k % 128 == 0, layer, scheme, "2-bit weights with a multiple of 128 inputs")
            return scheme
        plain = grid.element in ("int4", "int8") and not (grid.zero_point or scheme.input)
        require_fit(plain, layer, scheme, "FP8, 2-bit, or symmetric int4 or int8 weights alone")
        require_fit(n % 16 == k % 64 == 0, layer, scheme, "multiples of 16 x 64")
        require_fit(grid.scale_shape((n, k))[1] == 1, layer, scheme, "one scale per channel")
        return scheme.with_weight(group=ROW)

    def block(self, inventory: Inventory) -> Block:
        methods = {layer: _method(scheme) for layer, scheme in inventory.schemes.items()}
        block: Block = {"quantization": "mix_quant"}
        for kind, key in (("linear", "dense"), ("expert", "moe")):
            if found := [m for layer, m in methods.items() if layer.kind == kind]:
                block[f"{key}_quant_type"] = commonest(found)
        if "wint2" in methods.values():
            wide = {k: m for k, m in methods.items() if k.is_expert and m != "wint2"}
            ranges = {
                "quant_type": next(iter(wide.values()), "wint4"),
                "quant_end_layer": max((layer.block or 0 for layer in wide), default=-1),
            }
            block = {
                "quantization": "wint2",
                "dense_quant_type": block.get("dense_quant_type", "wint8"),
                "moe_quant_type": "w4w2",
                "moe_quant_config": {"moe_w4_quant_config": ranges},
            }
        elif len(names := set(methods.values())) == 1 and not inventory.cache:
            block = {"quantization": names.pop()}
        for scheme in set(inventory.schemes.values()):
            if _method(scheme) == "block_wise_fp8":
                block["weight_block_size"] = list(scheme.weight.group)
        block["is_quantized"] = bool(methods)
        # This dialect quantizes on load whatever it is not told to leave.
        floats = [layer.name for layer in inventory.floats if layer.kind in self.kinds]
        return block | {"modules_to_not_convert": floats} if floats else block

    def settings(self, settings: Block) -> Block:
        """Either of the two keys would make FastDeploy take the weights to be in torch's layout."""
        kept = {
            k: v for k, v in settings.items() if k not in ("torch_dtype", "transformers_version")
        }
        defaults = {"dtype": settings.get("torch_dtype", "bfloat16")}
        if theta := (settings.get("rope_parameters") or {}).get("rope_theta"):
            defaults["rope_theta"] = theta
        return defaults | kept

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        factor = 1 if cache.zero_point else cache.number.max
        return {
            f"cache{key[0]}_matmul.activation{key[1:]}": np.resize(a, max(a.size, heads)) * factor
            for key, a in arrays.items()
        }


def _method(scheme: Scheme) -> str:
    grid = scheme.weight
    if grid.element == "e4m3":
        return "tensor_wise_fp8" if grid.group == TENSOR else "block_wise_fp8"
    return f"wint{grid.number.bits}"
