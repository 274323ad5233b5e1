"""A format as a whole checkpoint: which schemes it holds, and the config block that says so."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from qregistry.base.errors import QuantizationError
from qregistry.checkpoint.signatures import FORMATS, Signature
from qregistry.naming.names import ORDINARY, Layer
from qregistry.numerics.scheme import NVFP4, CacheScheme, Scheme, Shape

from .base import WeightFormat

T = TypeVar("T", bound=Hashable)
Block = dict[str, Any]  # a quantization block, or a part of one
Schemes = dict[Layer, Scheme]
CacheArrays = Mapping[str, np.ndarray]  # one attention module's `k_scale`, `v_zero_point`...

FP8_CACHE = CacheScheme("float8_e4m3fn")


@dataclass(frozen=True)
class Inventory:
    """What a block describes.

    Attributes:
        floats: The matrices that stay float, embeddings aside.
        cache_size: The length of the longest stored KV scale; 0 if there are none.
    """

    schemes: Schemes
    floats: list[Layer]
    cache: CacheScheme | None = None
    cache_size: int = 0

    @property
    def ignored(self) -> list[str]:
        return [layer.name for layer in self.floats]


class CheckpointFormat(Signature):
    """A format's entry point. One that does not define `block` is read-only.

    Its methods refuse what other programs could not read. They need not check that the block means
    the schemes: the writer reads it back to see.

    Attributes:
        weight_formats: The ways in which it stores a layer.
        default_for: The methods whose default format this is, besides the one of the same name.
        kinds: The kinds of layer that it holds.
        for_engines: Other programs read it, so their assumptions must hold.
        cache_alone: It can describe a KV cache over float weights.
        transposed_layers: Its readers know layers whose float weight is [in, out].
        interleaved_experts: It is for experts whose gate and up rows take turns, kept stacked.
        shared_tables: Its readers tie a head to a quantized table.
        paddle_layout: All float weights are [in, out].
    """

    weight_formats: tuple[WeightFormat, ...] = ()
    default_for: tuple[str, ...] = ()
    kinds: tuple[str, ...] = (*ORDINARY, "head", "unknown")
    for_engines = True
    cache_alone = transposed_layers = interleaved_experts = shared_tables = paddle_layout = False

    @property
    def name(self) -> str:
        return FORMATS.name_of(type(self)) or type(self).__name__

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(CheckpointFormat, method)

    # Reading

    def scheme(self, block: Mapping[str, Any], layer: Layer) -> Scheme | None:
        """What a stored block says of a layer. A method of the format's name replaces this."""
        raise NotImplementedError

    # Writing

    def block(self, inventory: Inventory) -> Block:
        """config.json's `quantization_config`."""
        raise NotImplementedError

    def weight_format(self, scheme: Scheme) -> WeightFormat:
        return self.weight_formats[0]

    def options(self, schemes: Schemes) -> Block:
        """Values for the options that the user left open, which gave these schemes."""
        return {}

    def adapt(self, schemes: Schemes) -> Schemes:
        """The schemes as stored: the same weights, perhaps with scales repeated or retyped."""
        return {layer: self.stored(layer, scheme) for layer, scheme in schemes.items()}

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        """`adapt` for one layer. It refuses with `require_fit`."""
        return scheme

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        """KV scales by their names under the attention module."""
        raise QuantizationError("it has no place for calibrated KV scales")

    def caveats(self, schemes: Schemes) -> Iterator[str]:
        """Where other programs will not do what qregistry does with the result."""
        if self.for_engines and any(scheme.input == NVFP4 for scheme in schemes.values()):
            yield (
                "NVFP4 inputs have no calibrated scale, so other programs will leave them in 16 "
                "bits; for W4A4 there, quantize with calibration"
            )

    def settings(self, settings: Block) -> Block:
        """The rest of config.json, as the format's readers need it."""
        return settings

    def side_documents(self, block: Block) -> dict[str, Block]:
        """The contents of the side files that are written."""
        return dict.fromkeys(self.side_files, block)


def get_format(name: str) -> CheckpointFormat:
    format = FORMATS.get(name)()
    if not isinstance(format, CheckpointFormat):
        raise QuantizationError(f"the format {name} is not a CheckpointFormat")
    return format


def shape_of(layer: Layer) -> Shape:
    assert layer.shape is not None
    return layer.shape


def require_fit(condition: object, layer: Layer, scheme: Scheme, what: str) -> None:
    """Refuse a layer. `what` is what the format takes instead."""
    if not condition:
        n, k = shape_of(layer)
        raise QuantizationError(f"it takes {what}, and {layer.name} is {n} x {k}, {scheme}")


def commonest(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def common_group(schemes: Schemes) -> Block:
    """The option that gives these layers one group size, if they have several."""
    widths = math.gcd(*(shape_of(layer)[1] for layer in schemes))
    sizes = {scheme.weight.group[1] for scheme in schemes.values()}
    size = next((size for size in (128, 64, 32) if widths % size == 0), None)
    return {"group_size": size} if size and len(sizes) > 1 else {}


def without_dynamic_fp4(scheme: Scheme) -> Scheme:
    """Engines need a stored scale to quantize inputs to NVFP4; without one they run W4A16."""
    return replace(scheme, input=None) if scheme.input == NVFP4 else scheme


def scalar_cache(arrays: CacheArrays, cache: CacheScheme) -> CacheArrays:
    if cache != FP8_CACHE or any(array.size > 1 for array in arrays.values()):
        raise QuantizationError("its KV scales are for FP8, with one value per layer")
    return {f"{key[0]}_proj.{key}": array.reshape(()) for key, array in arrays.items()}
