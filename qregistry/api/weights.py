"""Reading, packing and multiplying by a weight with no layer involved, as serving engines do."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from os import PathLike
from typing import Literal, TypeAlias

import numpy as np

from qregistry.backend import backend_of, get_backend
from qregistry.base.arrays import FLOATS, Array, Tensor
from qregistry.base.errors import QuantizationError, error_context, unknown_choice
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.kernels.matmul.reference import Buffers
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.operands import OwnBuffers, check_buffers
from qregistry.layers.packed import Packing, array_on
from qregistry.layers.shard import STYLES, Shard
from qregistry.layers.updating import quantize_for
from qregistry.layout import Layout
from qregistry.loading import Plan
from qregistry.loading.mapping import Source, Sources, part_heights
from qregistry.naming.names import Layer, classify, parts_of, without_numbers
from qregistry.numerics.quantizers import expert_batches, quantize_stack
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight, concatenate

Matrix: TypeAlias = Tensor | Array | QuantizedWeight  # [out, in], on Paddle too
Split = Literal["rows", "columns"]
_SPLITS = {"rows": STYLES["colwise"], "columns": STYLES["rowwise"]}


class PackedWeight(Packing):
    """A weight, or a stack of experts, as the kernels read it. `pack_weight` makes one.

    Attributes:
        buffers: Its tensors by name, looked up at each use. To own them, assign any mapping that
            has the same ones, such as a module's own buffers.
    """

    def __init__(self, layout: Layout, like: Tensor) -> None:
        backend = backend_of(like)
        super().__init__(backend)
        self.set_layout(layout)
        dtype = backend.dtype(like)
        specs = {**layout.buffers, layout.tag: ((1,), dtype if dtype in FLOATS else "float32")}
        tensors = {name: backend.empty(like, *spec) for name, spec in specs.items()}
        self.buffers: Buffers = OwnBuffers(tensors)

    def update(self, weight: Matrix | Sequence[Matrix]) -> None:
        """Refill it in place, from floats or in its own scheme. A fault changes nothing."""
        layout, buffers = self.layout, self.buffers
        matrices, experts = _matrices(weight)
        if experts != layout.experts:
            raise QuantizationError(f"this weight has {layout.experts} experts, not {experts}")
        check_buffers(layout, buffers, self.backend)
        on_cpu = self.backend.device(buffers["codes"]).type == "cpu"
        writes = []
        for batch in expert_batches(len(matrices), (layout.n, layout.k), on_cpu):
            given = [_on_device(matrices[number], buffers["codes"]) for number in batch]
            weights = [each for each in given if isinstance(each, QuantizedWeight)]
            if floats := [each for each in given if not isinstance(each, QuantizedWeight)]:
                weights = quantize_for(self, buffers, floats, batch.start)
            writes += self.pack(buffers, weights, batch.start)
        for tensor, array in writes:
            self.backend.write(tensor, array)

    def dequantize(self) -> Tensor:
        """float32 [out, in], or [experts, out, in]: what `multiply` multiplies by."""
        return self.floats(self.buffers, effective=True)


def quantize_weight(
    weight: Tensor | Array, quantization: Spec | Scheme, name: str = "linear"
) -> QuantizedWeight:
    """Quantize floats [out, in] where they lie, to slice or fuse them before `pack_weight`."""
    (floats, *_), experts = _matrices(weight)
    if experts or isinstance(floats, QuantizedWeight):
        raise QuantizationError("quantize_weight takes one float matrix [out, in]")
    scheme = _scheme(quantization, name, floats.shape, experts)
    is_array = isinstance(weight, np.ndarray)
    with nullcontext() if is_array else backend_of(weight).full_precision():
        return _quantized([floats], scheme)[0]


def pack_weight(
    weight: Matrix | Sequence[Matrix],
    quantization: Spec | Scheme = None,
    *,
    like: Tensor | None = None,
    name: str = "linear",
) -> PackedWeight:
    """Pack a weight [out, in], or a stack of experts: a sequence of them, or [experts, out, in].

    Args:
        weight: Floats, which are quantized, or a `QuantizedWeight`.
        quantization: For floats, a `Scheme` or anything that `resolve` takes.
        like: A tensor of the framework, and on the device, that is to hold it. By default the
            weight, if that is a tensor, and else the CPU.
        name: The layer's name, for a flag's rules.
    """
    matrices, experts = _matrices(weight)
    if like is None:
        like = _home(weight[0] if isinstance(weight, Sequence) else weight)
    backend = backend_of(like)
    shape = matrices[0].shape
    scheme = None
    if not isinstance(matrices[0], QuantizedWeight):
        scheme = _scheme(quantization, name, shape, experts)
    elif quantization is not None:
        raise QuantizationError("this weight is quantized already; leave out the quantization")
    with backend.full_precision():
        for batch in expert_batches(len(matrices), shape, backend.device(like).type == "cpu"):
            weights = _quantized([_on_device(matrices[number], like) for number in batch], scheme)
            if not batch.start:
                packed = PackedWeight(Layout.of(weights[0]).stacked(experts), like)
            packed.write(packed.buffers, weights, batch.start)
    return packed


def multiply(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    experts: Tensor | None = None,
    activations: str = "auto",
) -> Tensor:
    """`x @ weight.T + bias`, exactly as a quantized layer computes it.

    Args:
        experts: For a stack, the expert numbers [tokens * k], token by token. The result has a row
            for each, of zeros where no such expert exists. The bias is then [experts, out].
        activations: As for `load`.
    """
    return weight.backend.multiply(weight, weight.buffers, x, bias, experts, activations)


class WeightReader:
    """Opens a checkpoint once, to read any rank's slice of any of its weights.

    Float weights are quantized whole and then sliced, so the number of ranks changes no value.
    A name may be fused (`qkv_proj`, `gate_up_proj`) or not, however the checkpoint stores it.

    Args:
        quantization: As for `resolve`. A quantized checkpoint needs none.
        options: For the Hub client, such as `revision`.
    """

    def __init__(self, path: str | PathLike, quantization: Spec = None, **options: object) -> None:
        checkpoint = Checkpoint.of(path, weights=True, **options)
        checkpoint.require_weights()
        self.config = resolve(quantization, checkpoint)
        self._planned = Plan(checkpoint, self.config).entries
        heights: dict[str, int] = {}
        for name, planned in self._planned.items():
            with suppress(QuantizationError):  # such as a vision tower's, whose heads differ
                if parts := parts_of(name):
                    rows = part_heights(name, planned.shape[0], checkpoint)
                    heights.update(zip(parts, rows, strict=True))
        self._sources = Sources(self._planned, heights=heights)

    def schemes(self) -> dict[str, Scheme | None]:
        """The scheme of each matrix by its stored name; None for those that stay float."""
        return {name: planned.scheme for name, planned in self._planned.items()}

    def read(
        self,
        name: str,
        rank: int = 0,
        size: int = 1,
        split: Split = "rows",
        kv_heads: int | None = None,
    ) -> QuantizedWeight | np.ndarray:
        """One of `size` slices of a layer's weight: floats [out, in], if the layer stays float.

        Args:
            split: `rows` divides the outputs of each fused part, and `columns` the inputs.
            kv_heads: Those of `k_proj` and `v_proj`. Where ranks outnumber them, neighbours share.
        """
        if split not in _SPLITS:
            raise unknown_choice("split", split, _SPLITS)
        if not 0 <= rank < size:
            raise QuantizationError(f"{size} rank(s) have no rank {rank}")
        planned = self._planned
        quantized = cache(lambda stored: planned[stored].weight())  # it may hold several parts
        weights, floats = [], []
        for part, source in self._parts(name, size > 1 and split == "rows").items():
            whole: QuantizedWeight | np.ndarray
            if scheme := planned[source.names[0]].scheme:
                whole = source.weight([quantized(each) for each in source.names])
            else:
                whole = source.floats([planned[each].module.read_weight() for each in source.names])
            layer = Layer(part, classify(part, "linear"), whole.shape)
            shard = Shard(_SPLITS[split], rank, size)
            with error_context(part):
                if kv_heads and split == "rows" and layer.leaf in ("k_proj", "v_proj"):
                    shard = shard.of_heads(kv_heads)
                if reason := shard.obstacle(layer, scheme):
                    raise QuantizationError(reason)
            if isinstance(whole, QuantizedWeight):
                weights.append(shard.weight(whole))
            else:
                floats.append(shard.floats(whole))
        with error_context(f"{name}, whose parts can be read one by one"):
            if weights and floats:
                raise QuantizationError("some are float, and some quantized")
            return concatenate(weights) if weights else np.concatenate(floats)

    def read_experts(
        self, name: str, experts: Iterable[int], rank: int = 0, size: int = 1, split: Split = "rows"
    ) -> list[QuantizedWeight | np.ndarray]:
        """`read` of the chosen experts of `<experts>.<projection>`, for `pack_weight` to stack."""
        parent, _, leaf = name.rpartition(".")
        return [self.read(f"{parent}.{expert}.{leaf}", rank, size, split) for expert in experts]

    def _parts(self, name: str, apart: bool) -> dict[str, Source]:
        """A matrix that is stored fused is cut into its parts only if they are needed `apart`."""
        source = self._sources.find(name)
        if source and len(source.names) == 1 and not apart:
            return {name: source}
        parts = {}
        for part in parts_of(name) or [name]:
            source = self._sources.find(part)
            if source is None:
                known = list(dict.fromkeys(map(without_numbers, self._planned)))
                raise unknown_choice("layer", part, known[:30])
            parts[part] = source
        return parts


def _matrices(weight: Matrix | Sequence[Matrix]) -> tuple[list[Array | QuantizedWeight], int]:
    """Each expert's weight, or else the one; and the number of experts."""
    if isinstance(weight, Sequence):
        matrices = [_as_array(each) for each in weight]
        experts = len(matrices)
    else:
        whole = _as_array(weight)
        experts = whole.shape[0] if len(whole.shape) == 3 else 0
        matrices = [whole] if isinstance(whole, QuantizedWeight) or not experts else list(whole)
    kinds = {(isinstance(each, QuantizedWeight), tuple(each.shape)) for each in matrices}
    if len(kinds) != 1 or len(matrices[0].shape) != 2 or 0 in matrices[0].shape:
        shapes = sorted(list(shape) for _, shape in kinds)
        raise QuantizationError(f"a matrix [out, in] or like experts are expected, not {shapes}")
    return matrices, experts


def _as_array(weight: Matrix) -> Array | QuantizedWeight:
    if isinstance(weight, np.ndarray | QuantizedWeight):
        return weight
    return backend_of(weight).array(weight)


def _home(weight: Matrix) -> Tensor:
    if isinstance(weight, np.ndarray | QuantizedWeight):
        return get_backend().on_device("cpu")
    return weight


def _quantized(
    batch: list[Array | QuantizedWeight], scheme: Scheme | None
) -> list[QuantizedWeight]:
    """All are floats if there is a scheme, and else all are quantized already."""
    if scheme is None:
        return [each for each in batch if isinstance(each, QuantizedWeight)]
    floats = [each for each in batch if not isinstance(each, QuantizedWeight)]
    return quantize_stack(floats, scheme, loops_for(floats[0]))


def _on_device(matrix: Array | QuantizedWeight, like: Tensor) -> Array | QuantizedWeight:
    backend = backend_of(like)
    if isinstance(matrix, QuantizedWeight):
        return matrix.map(lambda array: array_on(like, array, backend))
    return array_on(like, matrix, backend)


def _scheme(quantization: Spec | Scheme, name: str, shape: Shape, experts: int) -> Scheme:
    if isinstance(quantization, Scheme):
        return quantization
    config = resolve(quantization)
    if config is None:
        raise QuantizationError("a float weight needs a quantization, such as 'wint4'")
    scheme = config.scheme_for(name, shape, "expert" if experts else None)
    if scheme is None:
        raise QuantizationError(f"{config.name()} leaves {name!r} in float, so it is not packed")
    return scheme
