"""A checkpoint's tensors as a serving engine reads them, translated one by one into weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from typing import cast

from qregistry.backend import backend_of
from qregistry.base.arrays import FLOATS, Array, Tensor, bitcast, to_numpy
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.checkpoint import Checkpoint, Header
from qregistry.checkpoint.modules import StoredModule
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.packed import array_on
from qregistry.layers.requantizing import quantize_like
from qregistry.loading.cache_scales import CacheScales
from qregistry.loading.plan import Plan
from qregistry.loading.weights import PlannedWeight
from qregistry.naming.families import PADDLE_ROOTS
from qregistry.naming.names import ORDINARY, as_stored, canonical, fused_name, parts_of
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight


@dataclass
class PendingWeight:
    """A whole weight [out, in] that is decoded or quantized only if someone wants it."""

    name: str
    shape: Shape
    read: Callable[[], QuantizedWeight]

    @cached_property
    def weight(self) -> QuantizedWeight:
        return self.read()


Translated = tuple[str, Tensor | PendingWeight]


class WeightStream:
    """For an engine that reads the files, or is sent the tensors, by itself.

    It `claim`s its layers as it builds them, and then passes its tensors through `translate`.
    Only the checkpoint's headers are read here, so later tensors may come from anywhere.

    Args:
        quantization: As for `resolve`.
        like: A torch tensor on the device that is to do the quantizing.
        options: For the Hub client, such as `revision`.
    """

    def __init__(
        self, path: str | PathLike, quantization: Spec, like: Tensor, **options: object
    ) -> None:
        checkpoint = Checkpoint.of(path, weights=True, **options)
        checkpoint.require_weights()
        self.config = resolve(quantization, checkpoint)
        self._plan = Plan(checkpoint, self.config)
        if stored := self._plan.dequantized:
            raise QuantizationError(
                f"no layer can hold {abbreviate(stored)} packed; `qregistry convert` writes a "
                "checkpoint with such weights in float"
            )
        self._backend = backend_of(like)
        self._place = partial(array_on, like, backend=self._backend)
        self._claimed: set[str] = set()
        self._arrived: dict[str, dict[str, Tensor]] = defaultdict(dict)
        modules = [*self._plan.entries, *self._plan.cache_scales]
        self._engine_names = {name: _torch_name(name) for name in modules}
        self._index()
        self._heads: dict[str, list[PlannedWeight]] = defaultdict(list)  # by their tied table
        for entry in self._plan.entries.values():
            if entry.tied_to:
                self._heads[entry.tied_to].append(entry)
        # The modules that each tensor belongs to, and as what. A stack belongs to each expert.
        self._uses: dict[str, list[tuple[str, str]]] = defaultdict(list)
        planned = {name: entry.module for name, entry in self._plan.entries.items()}
        for name, module in (self._plan.modules | planned).items():
            for suffix, header in module.tensors.items():
                self._uses[header.name].append((name, suffix))

    def rename(self, change: Callable[[str], str]) -> None:
        """Say what the engine calls the checkpoint's modules, before any is claimed."""
        self._engine_names = {name: change(old) for name, old in self._engine_names.items()}
        self._index()

    def claim(self, layer: str) -> dict[str, Scheme | None]:
        """The modules in an engine's layer, fused or not, or in its `experts`, with their schemes.

        `translate` will give a `PendingWeight` for each that has one.
        """
        found = [self._plan.entries.get(name) for name in self._layers.get(canonical(layer), [])]
        schemes = {entry.name: entry.scheme for entry in found if entry}
        self._claimed.update(schemes)
        return schemes

    def unclaimed(self) -> list[str]:
        """The modules that have a scheme, and no layer to take them."""
        entries = self._plan.entries.values()
        return [each.name for each in entries if each.scheme and each.name not in self._claimed]

    def cache_scales(self, attention: str) -> CacheScales | None:
        """The stored KV scales of an attention module."""
        names = self._layers.get(canonical(attention))
        return self._plan.cache_scales.get(names[0]) if names else None

    def translate(self, name: str, tensor: Tensor) -> Iterator[Translated]:
        """What a float checkpoint for torch would have in its place, if anything.

        A quantized weight comes with the last of its tensors, and experts one by one, even from a
        stack. One that is stored quantized may also be given as floats. Unknown names pass through.
        """
        entry = self._plan.entries.get(name.removesuffix(".weight"))
        if entry and entry.format and self._backend.dtype(tensor) in FLOATS:
            for each in (entry, *self._heads.get(entry.name, ())):
                yield self._from_floats(each, tensor)
        elif name in self._uses:
            yield from self._translate(name, tensor)
        elif name not in self._plan.checkpoint.tensors:  # else it is a KV scale
            yield name, tensor

    def quantize(self, module: str, floats: Tensor) -> QuantizedWeight:
        """A matrix [out, in] in the scheme of one of the checkpoint's modules."""
        entry = self._plan.entries[module]
        assert entry.scheme is not None
        array = self._place(self._backend.array(floats))
        with error_context(module), self._backend.full_precision():
            if entry.format:  # its input scales and order of columns must stay
                return quantize_like(entry.weight(self._place), entry.shape, array)
            return quantize_weight(array, entry.scheme, loops=loops_for(array))

    def _index(self) -> None:
        self._layers: dict[str, list[str]] = defaultdict(list)
        for name, renamed in self._engine_names.items():
            entry = self._plan.entries.get(name)
            if entry and entry.layer.is_expert:
                keys = {renamed.rsplit(".", 2)[0]}
            else:
                keys = {renamed, fused_name(renamed), *parts_of(renamed)}
            for key in set(map(canonical, keys)):
                self._layers[key].append(name)

    def _translate(self, name: str, tensor: Tensor) -> Iterator[Translated]:
        whole = self._plan.checkpoint.tensors[name]
        stays_float = False
        for module, suffix in self._uses[name]:
            entry = self._plan.entries.get(module)
            if not (entry and entry.scheme and self._is_quantized(entry)):
                stays_float = True
                continue
            part = _part(tensor, whole, entry.module.tensors[suffix])
            if entry.format and suffix != "bias":
                self._arrived[module][suffix] = part
                if self._arrived[module].keys() >= entry.module.tensors.keys() - {"bias"}:
                    yield self._from_stored(entry, self._arrived.pop(module))
            elif suffix == "weight":
                yield self._from_floats(entry, part.T if entry.module.transposed else part)
            else:
                yield f"{_torch_name(module)}.{suffix}", part
        if stays_float:
            module, suffix = self._uses[name][0]
            is_matrix = suffix == "weight" and len(whole.shape) == 2
            flip = is_matrix and self._plan.paddle_layout and self._plan.modules[module].transposed
            yield _torch_name(name), tensor.T if flip else tensor

    def _is_quantized(self, entry: PlannedWeight) -> bool:
        """A table is rounded even if it is then held in float, as a head may be tied to it."""
        return bool(entry.format) or entry.name in self._claimed or entry.layer.kind == "embedding"

    def _from_floats(self, entry: PlannedWeight, floats: Tensor) -> Translated:
        if tuple(floats.shape) != entry.shape:
            raise QuantizationError(
                f"{entry.name} is {list(entry.shape)} as [out, in], not {list(floats.shape)}"
            )
        return self._as_held(entry, partial(self.quantize, entry.name, floats), floats)

    def _from_stored(self, entry: PlannedWeight, tensors: dict[str, Tensor]) -> Translated:
        def read() -> QuantizedWeight:
            headers = {
                suffix: self._in_memory(entry.module.tensors[suffix], tensor)
                for suffix, tensor in tensors.items()
            }
            return replace(entry, module=StoredModule(headers)).weight(self._place)

        return self._as_held(entry, read, next(iter(tensors.values())))

    def _as_held(
        self, entry: PlannedWeight, read: Callable[[], QuantizedWeight], like: Tensor
    ) -> Translated:
        name = f"{_torch_name(entry.name)}.weight"
        if entry.name in self._claimed or entry.layer.kind in ORDINARY:
            return name, PendingWeight(entry.name, entry.shape, read)
        # Engines hold token tables and routers in float, which loses none of their values.
        return name, self._backend.tensor(read().effective(), like)

    def _in_memory(self, header: Header, tensor: Tensor) -> Header:
        found = self._backend.dtype(tensor), tuple(tensor.shape)
        if found != (header.dtype, header.shape):
            raise QuantizationError(
                f"{header.name} is {header.dtype} {list(header.shape)} in the checkpoint that was "
                f"opened, but {found[0]} {list(found[1])} now"
            )
        flat = cast(Array, tensor.cpu().contiguous().reshape((-1,)))
        raw = to_numpy(bitcast(flat, "uint8"))  # numpy has no view of an FP8 tensor
        return header._replace(source=raw.tobytes(), offset=0)


def _part(tensor: Tensor, whole: Header, part: Header) -> Tensor:
    """The values of `part` within a tensor, such as one expert's in a stack."""
    if part.shape == whole.shape:
        return tensor
    return tensor.reshape((-1, *part.shape))[(part.offset - whole.offset) // part.nbytes]


def _torch_name(name: str) -> str:
    """What a checkpoint for torch calls a module or tensor of one for Paddle."""
    if name.partition(".")[0] in PADDLE_ROOTS:
        return as_stored(f"model.{canonical(name)}")
    return name
