"""The one mapping between stored tensors and a model's layers, for loading, updating and saving.

Between the two stands the matrix [out, in] of one layer, or of one expert. A `Source` says which
rows of which other matrices it is made of. An `Arrangement` says how a model holds it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import Array, cast, namespace, to_numpy
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint import Checkpoint
from qregistry.layers.shard import Shard
from qregistry.naming.families import FLAT_STACKS
from qregistry.naming.names import as_stored, canonical, expert_names, fused_name, parts_of
from qregistry.numerics.folds import Fold, joined
from qregistry.numerics.weight import Index, QuantizedWeight, concatenate

Dims = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """Concatenate the modules `names`, and take `rows`. That fuses, splits and reorders.

    Attributes:
        height: The rows that they must have in all, if the result has only some.
    """

    names: tuple[str, ...]
    rows: Index | None = None
    height: int | None = None

    def weight(self, parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
        whole = concatenate(parts)
        return whole if self.rows is None else whole.rows(self.rows)

    def floats(self, parts: Sequence[Array]) -> Array:
        """From their weights, or from their biases."""
        whole = namespace(parts[0]).concat(parts) if len(parts) > 1 else parts[0]
        return whole if self.rows is None else whole[self.rows]

    def fold(self, parts: Sequence[Fold], heights: Sequence[int]) -> Fold:
        whole = joined(parts, heights)
        return whole if self.rows is None else whole.take(self.rows)

    def check(self, shapes: Sequence[Dims], wanted: Dims) -> None:
        """Refuse modules of these shapes, unless they give a tensor of the wanted one."""
        if self.height:
            wanted = (self.height, *wanted[1:])
        alike = all(len(shape) == len(wanted) and shape[1:] == wanted[1:] for shape in shapes)
        if not alike or (wanted and sum(shape[0] for shape in shapes) != wanted[0]):
            raise QuantizationError(
                f"the model needs the shape {list(wanted)}, but {abbreviate(self.names)} has "
                f"{abbreviate(map(str, shapes))}"
            )


class Sources:
    """Finds a model's layers among stored modules, however either side spells and fuses them.

    Args:
        rename: Gives a stored module's name in the model.
        heights: The rows of the model's layers, to cut them from a fused module.
        row_order: Gives the order of a fused layer's rows, if not its parts one after the other.
        foreign: How the names begin of fused modules that do not have that order yet.
        rearranged: The sources of the layers that the model's library makes in a way of its own.
    """

    def __init__(
        self,
        names: Iterable[str],
        rename: Callable[[str], str] = str,
        heights: Mapping[str, int] | None = None,
        row_order: Callable[[str], np.ndarray | None] = lambda name: None,
        foreign: tuple[str, ...] = (),
        rearranged: Mapping[str, Source] | None = None,
    ) -> None:
        self._rearranged = dict(rearranged or {})
        self._heights = heights or {}
        self._row_order = row_order
        self._foreign = foreign
        # In order, as some of transformers' renamings start only once they have seen a name.
        self._exact = {rename(name): name for name in sorted(names)}
        self._loose: dict[str, list[str]] = defaultdict(list)
        for renamed, name in self._exact.items():
            self._loose[canonical(renamed)].append(name)

    def find(self, name: str) -> Source | None:
        """None if any part of the layer is missing."""
        if name in self._rearranged:
            return self._rearranged[name]
        if (whole := self._stored(name)) is not None:
            is_foreign = whole.startswith(self._foreign)
            return Source((whole,), self._row_order(name) if is_foreign else None)
        siblings = parts_of(name)
        parts = tuple(filter(None, map(self._stored, siblings)))
        if parts and len(parts) == len(siblings):
            return Source(parts, self._row_order(name))
        siblings = parts_of(fused_name(name))
        heights = [self._heights.get(sibling, 0) for sibling in siblings]
        if name in siblings and all(heights) and (whole := self._stored(fused_name(name))):
            start = sum(heights[: siblings.index(name)])
            return Source((whole,), slice(start, start + self._heights[name]), sum(heights))
        return None

    def share(self, name: str, twin: str) -> None:
        """Give a layer that is not stored the source of one whose weight it shares."""
        if not self.find(name) and (source := self.find(twin)):
            self._rearranged[name] = source

    def _stored(self, name: str) -> str | None:
        if name in self._exact:
            return self._exact[name]
        found = self._loose.get(canonical(name)) or self._loose.get(canonical(as_stored(name)), [])
        return found[0] if len(found) == 1 else None


class Arrangement:
    """How a model's float tensor holds matrices or biases: stacked, transposed, or a rank's part.

    Args:
        experts: The number of them in the tensor, or 0 if it is no stack.
        transposed: Whether the module that owns it holds its weights as [in, out].
        shards: This rank's part of each layer that is divided.

    Attributes:
        layers: The layer, or each expert, under the names that checkpoints use.
        suffix: What they call the tensor, such as `weight`.
        flat: The stack is a matrix, with one expert below the other.
    """

    def __init__(
        self, name: str, experts: int, transposed: bool, shards: Mapping[str, Shard]
    ) -> None:
        owner, _, self.suffix = name.rpartition(".")
        self.layers = [owner]
        if experts:
            self.layers = expert_names(name.removesuffix("_bias"), experts)
            self.suffix = "bias" if name.endswith("_bias") else "weight"
        self.stacked = experts > 0
        flat = next(filter(name.endswith, FLAT_STACKS), None) if experts else None
        self.flat = flat is not None
        self.transposed = FLAT_STACKS[flat] if flat else transposed and self.suffix == "weight"
        self.shard = shards.get(self.layers[0])

    def matrices(self, tensor: Array) -> list[Array]:
        """Each layer's values, from an undivided tensor."""
        count = len(self.layers)
        if self.flat and tensor.ndim == 2 and len(tensor) % count == 0:
            tensor = tensor.reshape((count, -1, tensor.shape[-1]))
        axes = 3 if self.suffix == "weight" else 2
        if self.stacked and (tensor.ndim != axes or len(tensor) != count):
            raise QuantizationError(f"{count} experts are expected, not {list(tensor.shape)}")
        return [self._turned(each) for each in (tensor if self.stacked else [tensor])]

    def tensor(self, matrices: Iterable[Array]) -> Array:
        """This rank's tensor, from each layer's values."""
        if self.shard:
            matrices = (self.shard.floats(_in_numpy(matrix)) for matrix in matrices)
        parts = [self._turned(matrix) for matrix in matrices]
        if self.flat:
            return namespace(parts[0]).concat(parts)
        return namespace(parts[0]).stack(parts) if self.stacked else parts[0]

    def matrix_shape(self, shape: Dims) -> Dims:
        """That of `matrices`, for an undivided tensor of this shape."""
        if self.flat:
            return self._turned_shape((shape[0] // len(self.layers), *shape[1:]))
        return self._turned_shape(shape[1:] if self.stacked else shape)

    def tensor_shape(self, shape: Dims) -> Dims:
        """That of `tensor`, for matrices of this shape."""
        if self.shard:
            rows, columns = (*shape, 1)[:2]  # a bias is divided like one column
            shape = self.shard.shape((rows, columns))[: len(shape)]
        shape = self._turned_shape(shape)
        if self.flat:
            return len(self.layers) * shape[0], *shape[1:]
        return (len(self.layers), *shape) if self.stacked else shape

    def _turned(self, matrix: Array) -> Array:
        return matrix.T if self.transposed and matrix.ndim == 2 else matrix

    def _turned_shape(self, shape: Dims) -> Dims:
        return shape[::-1] if self.transposed and len(shape) == 2 else shape


def interleaving(height: int) -> np.ndarray:
    """The order in which the rows of gate and up, one after the other, take turns."""
    return np.arange(height).reshape(2, -1).T.reshape(-1)


def part_heights(name: str, height: int, checkpoint: Checkpoint) -> list[int]:
    """The rows of q, k and v, or of gate and up, in a fused layer."""
    shares = [1, 1]
    if canonical(name).endswith("qkv_proj"):
        heads = checkpoint.setting("num_attention_heads") or 0
        key_heads = checkpoint.setting("num_key_value_heads") or heads
        shares = [heads, key_heads, key_heads]
    if not all(shares) or height % sum(shares):
        raise QuantizationError(
            f"{name}: its {height} rows do not fit the sizes in config.json, such as "
            "num_attention_heads and num_key_value_heads"
        )
    return [share * height // sum(shares) for share in shares]


def _in_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else to_numpy(cast(array, "float32"))
