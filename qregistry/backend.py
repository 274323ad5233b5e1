"""What qregistry needs from a framework. It knows nothing of number formats."""

import importlib.util
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from qregistry.base.arrays import Array, Module, Tensor
from qregistry.base.errors import QuantizationError
from qregistry.base.registry import Registry
from qregistry.kernels.matmul.reference import Buffers
from qregistry.kernels.runtime import Runtime
from qregistry.layout import Layout
from qregistry.naming.names import Kind, Layer
from qregistry.numerics.scheme import Shape

Movable = TypeVar("Movable")


@dataclass(frozen=True)
class Slot:
    """A place in a model that can hold a quantized weight.

    Attributes:
        name: For a stack, `<experts>.<projection>`, with no expert number.
        open: Gives the layer. For a stack this rebuilds the model, so call it only to quantize.
        experts: The number of weights in a stack, or 0.
        obstacle: Why the layer cannot be quantized, if so.
    """

    name: str
    kind: Kind
    shape: Shape
    open: Callable[[], Any]
    experts: int = 0
    obstacle: str | None = None

    def layers(self) -> list[Layer]:
        """Itself, or each expert of a stack, under the names that checkpoints use."""
        parent, _, leaf = self.name.rpartition(".")
        names = [f"{parent}.{e}.{leaf}" for e in range(self.experts)] or [self.name]
        return [Layer(name, self.kind, self.shape) for name in names]


class Multiplier(Protocol):
    """What `Backend.multiply` is given to multiply with: a `layers.packed.Packing`."""

    layout: Layout
    spec: str
    buffer_names: tuple[str, ...]

    def run(
        self,
        x: Tensor,
        buffers: Buffers,
        bias: Tensor | None,
        experts: Tensor | None,
        activations: str,
        key: Hashable,
    ) -> Tensor: ...


class Backend(Runtime):
    """Registered under its framework's import name, in the entry-point group qregistry.backends."""

    name: str
    library: str | None = None  # the model library that builds its models

    def __reduce__(self) -> tuple:
        return get_backend, (self.name,)  # copies and pickles of a model share the one backend

    # Float models

    @abstractmethod
    def linear(self, weight: np.ndarray, bias: np.ndarray | None = None) -> Any:
        """A new float32 linear layer with a weight [N, K], for conformance checks."""

    @abstractmethod
    def slot(self, layer: Any, name: str) -> Slot | None:
        """A single float layer's slot; None if it is of no kind that can be quantized."""

    @abstractmethod
    def slots(self, model: Any) -> Iterator[Slot]:
        """Every float layer and stack of experts. The model itself may be one."""

    @abstractmethod
    def modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        """The model and every module in it, by name."""

    @abstractmethod
    def float_weight(self, layer: Any, expert: int | None = None) -> Tensor:
        """A view of a float layer's weight as [N, K]."""

    @abstractmethod
    def state(self, model: Any) -> Mapping[str, Tensor]:
        """The tensors that a checkpoint must fill. Tied ones are the same object."""

    @abstractmethod
    def is_transposed(self, layer: Any) -> bool:
        """Whether a float layer holds its weight as [K, N]."""

    def full_precision(self) -> AbstractContextManager[None]:
        """For a while, ignore the caller's modes that change results, such as autocast."""
        return nullcontext()

    # Quantized layers

    @abstractmethod
    def allocate(
        self, layer: Any, buffers: Mapping[str, tuple[tuple[int, ...], str | None]]
    ) -> None:
        """Make these the layer's only buffers, zeroed. The dtype None is its float type."""

    @abstractmethod
    def write(self, tensor: Tensor, array: Array) -> None:
        """Copy into a tensor, converting the type; on return the device holds the values."""

    @abstractmethod
    def resize(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        """Give a model's tensor another shape, if it differs. Its values are then undefined."""

    @abstractmethod
    def drop_weight(self, layer: Any) -> None:
        """Let go of the float weight."""

    @abstractmethod
    def adopt(self, layer: Any, method: object) -> None:
        """Turn a layer, in place, into one whose forward pass is `method.apply`."""

    @abstractmethod
    def multiply(
        self,
        packing: Multiplier,
        buffers: Buffers,
        x: Tensor,
        bias: Tensor | None,
        experts: Tensor | None,
        activations: str,
    ) -> Tensor:
        """Check the operands, and `packing.run` them: for any leading dimensions of x, with
        gradients, and under the framework's compiler."""

    @abstractmethod
    def buffers(self, layer: Module) -> Buffers:
        """A module's own buffers, by name."""

    @abstractmethod
    def parameters(self, layer: Module) -> Mapping[str, Tensor]:
        """A module's own parameters, by name."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def on_device(self, device: object) -> Tensor:
        """A small float32 tensor on a device that the user named, such as `cpu` or `cuda:1`."""

    def bias(self, layer: Module) -> Tensor | None:
        return getattr(layer, "bias", None)

    def buffers_for(self, layer: Module, x: Tensor) -> Buffers:
        """A layer's buffers for one call. An offloaded layer's are uploaded to x's device."""
        return self.buffers(layer)

    def anchor(self, layer: Module) -> Tensor:
        """Any tensor on the device where a layer computes. Offloaded buffers lie elsewhere."""
        return self.buffers(layer)["codes"]

    def has_gpu(self) -> bool:
        return False

    def is_compiling(self) -> bool:
        """Whether the framework's compiler is tracing the caller."""
        return False

    def evaluating(self, model: Module) -> AbstractContextManager[None]:
        """For a while, no gradients and no dropout."""
        return nullcontext()

    def move(self, thing: Movable, like: Tensor) -> Movable:
        """A tensor, or a module in place, on the device of `like`."""
        return thing

    def expert_inputs(
        self, module: Module, leaf: str, *args: Tensor, **kwargs: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """What each expert of a stack `leaf` multiplies when its module gets these arguments."""
        raise self._lacks("calibration of experts in one parameter")

    def trainable_linear(self) -> Callable[..., Tensor]:
        """The function (matmuls, x, weight, bias) that runs a trainable layer under autograd."""
        raise self._lacks("quantized training")

    def bypassed_layers(self, model: Module) -> list[Module]:
        """The layers whose parent multiplies by their weight itself, and cannot be told not to."""
        return []

    def _lacks(self, feature: str) -> QuantizationError:
        return QuantizationError(f"the {self.name} backend has no {feature}")

    def has_memory(self, tensor: Tensor) -> bool:
        """Whether there is memory behind all of a tensor's elements."""
        return bool(tensor.data_ptr())

    def assert_in_range(self, ids: Tensor, count: int) -> None:
        """Have a GPU fail, without waiting for it, if an id is not one of `count` rows."""

    def finish(self, model: Any) -> None:
        """Called once a model's layers have been replaced."""

    # Tensor parallelism

    def rank(self, size: int) -> int:
        """This process's number among `size`, after joining them if that has not happened."""
        raise QuantizationError(f"the {self.name} backend has no tensor parallelism")

    def join(self, y: Tensor, gather: bool) -> Tensor:
        """The ranks' results side by side along the last axis, or else their sum."""
        raise NotImplementedError

    def hook(self, module: Any, before: Callable | None, after: Callable) -> None:
        """Pass a module's input through `before`, and its output through `after`."""
        raise NotImplementedError


BACKENDS: Registry[Backend] = Registry("backend", "qregistry.backends", Backend)


def get_backend(name: str | None = None) -> Backend:
    """A backend by name; by default torch if it is installed, else any that is."""
    names = sorted(BACKENDS.names(), key=lambda each: each != "torch")
    installed = [each for each in names if importlib.util.find_spec(each)]
    if name is None and installed:
        name = installed[0]
    if name is None or (name in ("torch", "paddle") and name not in installed):
        raise QuantizationError(
            f"{name or 'a framework'} is needed, and is not installed. From qregistry's folder, "
            "run pip install '.[torch]' or pip install paddlepaddle '.[paddleformers]'"
        )
    return BACKENDS.get(name)


def backend_of(model: Any) -> Backend:
    """The backend of a framework's layer or tensor."""
    for cls in type(model).__mro__:
        if (root := cls.__module__.partition(".")[0]) in BACKENDS:
            return BACKENDS.get(root)
    raise QuantizationError(
        f"a torch Module or a Paddle Layer is expected, not a {type(model).__name__}"
    )
