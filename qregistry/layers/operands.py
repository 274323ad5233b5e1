"""Checks between a layer's tensors, which users can change, and kernels, which trust addresses."""

from collections.abc import Hashable, Mapping

from qregistry.backend import Backend
from qregistry.base.arrays import Tensor
from qregistry.base.errors import QuantizationError
from qregistry.layout import Layout

_WAY_OUT = (
    "Packed buffers cannot be cast, reshaped or freed; load the model again, or use "
    "qregistry.update_weights"
)
_MAX_PASSED = 1 << 14
# By a hash of what was asked, as the answers themselves would have left the cache by the next call.
_passed: dict[int, Layout] = {}


class OwnBuffers(dict[str, Tensor]):
    """Buffers that were just allocated for a layout, and that no framework will move or cast.

    It keeps their memory, so nothing else can get their addresses, and those alone show that they
    are still what they were.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self.memory = [tensor.detach() for tensor in tensors.values()]
        self.addresses = [tensor.data_ptr() for tensor in tensors.values()]


def fingerprint(layout: Layout, buffers: Mapping[str, Tensor], *facts: Hashable) -> int | None:
    """A hash of all that a check of these buffers depends on, and of other `facts`.

    No hook sees `.data =` or `resize_`, so the tensors themselves are asked at each call. Whoever
    remembers the hash must keep the layout, so that no other gets its `id`.
    """
    try:
        if type(buffers) is OwnBuffers:
            if [tensor.data_ptr() for tensor in buffers.values()] == buffers.addresses:
                return hash((id(layout), facts, *buffers.addresses))
            buffers.memory, buffers.addresses = [], [-1]  # some were replaced: let the old ones go
        for name in layout.buffers:
            tensor = buffers[name]
            facts += tensor.data_ptr(), tensor.dtype, tensor.is_contiguous(), *tensor.shape
    except (KeyError, AttributeError, RuntimeError):  # missing, None, or without storage
        return None
    return hash((id(layout), facts))


def check_buffers(layout: Layout, buffers: Mapping[str, Tensor], backend: Backend) -> None:
    """Refuse buffers that are not the layout's. It is cheap for those that passed before."""
    key = fingerprint(layout, buffers)
    if key in _passed:
        return
    for name in layout.buffers:
        if fault := _fault(layout, name, buffers, backend):
            raise QuantizationError(
                f"the buffer `{name}` of a quantized {layout.n} x {layout.k} layer {fault}. "
                f"{_WAY_OUT}"
            )
    if key is not None:
        _remember(key, layout)


def _remember(key: int, layout: Layout) -> None:
    if len(_passed) > _MAX_PASSED:
        _passed.clear()
    _passed[key] = layout


def _fault(
    layout: Layout, name: str, buffers: Mapping[str, Tensor], backend: Backend
) -> str | None:
    tensor = buffers.get(name)
    if tensor is None:
        return "is missing"
    if fault := _content_fault(layout, name, tensor, backend):
        return fault
    if not tensor.is_contiguous():
        return "is not contiguous"
    device, expected = backend.device(tensor), backend.device(buffers["codes"])
    return None if device == expected else f"is on {device}, but its codes are on {expected}"


def _content_fault(layout: Layout, name: str, tensor: Tensor, backend: Backend) -> str | None:
    """Why a tensor cannot hold one of a layout's buffers, wherever it lies."""
    shape, dtype = layout.buffers[name]
    if tuple(tensor.shape) != shape:
        return f"has the shape {list(tensor.shape)}, not {list(shape)}"
    if not backend.has_memory(tensor):
        return "holds no values: it was emptied, or is on the meta device"
    return None if backend.dtype(tensor) == dtype else f"is {backend.dtype(tensor)}, not {dtype}"


def check_bias(layout: Layout, bias: Tensor, backend: Backend) -> None:
    key = hash((id(layout), bias.data_ptr(), *bias.shape))
    if key in _passed:
        return
    shape = (layout.experts, layout.n) if layout.experts else (layout.n,)
    if tuple(bias.shape) != shape:
        raise QuantizationError(
            f"this layer takes a bias of the shape {list(shape)}, but has {list(bias.shape)}"
        )
    if not backend.has_memory(bias):
        raise QuantizationError("this layer's bias was emptied, or is on the meta device")
    _remember(key, layout)


def wrong_width(layout: Layout, x: Tensor) -> QuantizationError:
    return QuantizationError(
        f"this layer takes inputs of width {layout.k}, but got the shape {list(x.shape)}"
    )


def check_experts(layout: Layout, experts: Tensor | None, tokens: int) -> None:
    """A stack takes as many expert numbers for each token, and a dense layer takes none."""
    if experts is None:
        if layout.experts:
            raise QuantizationError("a stack of experts needs each token's expert numbers")
        return
    if not layout.experts:
        raise QuantizationError("this layer is dense, and takes no expert numbers")
    shape = experts.shape
    if tokens:
        fits = len(shape) == 1 and shape[0] > 0 and shape[0] % tokens == 0
    else:
        fits = tuple(shape) == (0,)
    if not fits:
        raise QuantizationError(f"{list(shape)} expert numbers do not fit {tokens} tokens")


def state_mismatch(layout: Layout, state: Mapping[str, Tensor], prefix: str) -> str | None:
    """How the layer under `prefix` in a state dict differs in its scheme or size, if it does."""
    if prefix + layout.tag not in state:
        for key in state:
            if key.startswith(f"{prefix}holds_"):
                return f"scheme mismatch: the state dict has {key}, and the model {layout.tag}"
    for name, (shape, _) in layout.buffers.items():
        found = tuple(getattr(state.get(prefix + name), "shape", shape))
        if found != shape:
            return f"size mismatch for {prefix}{name}: {list(found)}, not {list(shape)}"
    return None


def check_state(layout: Layout, packed: Mapping[str, Tensor], backend: Backend) -> None:
    """Refuse one layer's packed buffers, by their keys in a state dict, if they are damaged."""
    for key, tensor in packed.items():
        name = key.rpartition(".")[2]
        fault = _content_fault(layout, name, tensor, backend)
        if not fault and name == "columns":
            columns = backend.array(tensor)
            if ((columns < -1) | (columns >= layout.k)).any():
                fault = f"names columns outside the layer's {layout.k}"
        if fault:
            raise QuantizationError(
                f"{key} {fault}. It holds packed bits: load the state dict as it was saved, and "
                "cast only its floating-point tensors"
            )
