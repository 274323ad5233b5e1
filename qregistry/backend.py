"""What qregistry needs from a framework. It knows nothing of number formats."""

import importlib.util
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from qregistry.base.arrays import FLOATS, Array, Module, Tensor
from qregistry.base.errors import QuantizationError
from qregistry.base.registry import Registry
from qregistry.kernels.matmul.reference import Buffers
from qregistry.kernels.runtime import Runtime
from qregistry.layout import Layout
from qregistry.naming.names import Kind, Layer, classify, expert_names
from qregistry.numerics.scheme import Scheme, Shape

Movable = TypeVar("Movable")
BufferSpecs = Mapping[str, tuple[tuple[int, ...], str | None]]  # None is the layer's float type


@dataclass(frozen=True)
class Slot:
    """A place in a model that can hold a quantized weight.

    Attributes:
        name: For a stack, `<experts>.<projection>`, with no expert number.
        open: Gives the layer. For a stack this rebuilds the model, so call it only to quantize.
        experts: The number of weights in a stack, or 0.
        obstacle: Why the layer cannot be quantized, if so.
        tied: The slots that are to share one quantized weight, itself included. The first makes it.
    """

    name: str
    kind: Kind
    shape: Shape
    open: Callable[[], Module]
    experts: int = 0
    obstacle: str | None = None
    tied: tuple["Slot", ...] = ()

    @classmethod
    def dense(
        cls, layer: Module, name: str, shape: Shape, embedding: bool = False, plain: bool = True
    ) -> "Slot":
        """A linear layer's or an embedding's. A `plain` one adds nothing to the forward pass."""
        kind = classify(name, "linear")
        if embedding or kind == "embedding":  # the class knows better than the name
            kind = "embedding" if embedding else "linear"
        obstacle = None if plain else f"{type(layer).__name__} has its own forward pass"
        return cls(name, kind, shape, lambda: layer, obstacle=obstacle)

    def layers(self) -> list[Layer]:
        """Itself, or each expert of a stack, under the names that checkpoints use."""
        names = expert_names(self.name, self.experts) or [self.name]
        return [Layer(name, self.kind, self.shape) for name in names]


class Multiplier(Protocol):
    """What `Backend.multiply` is given to multiply with: a `layers.packed.Packing`."""

    layout: Layout
    spec: str
    buffer_names: tuple[str, ...]

    @property
    def run(self) -> Callable[[Tensor, Buffers, Tensor | None, Tensor | None, str, Hashable], Any]:
        """Takes x [M, K], the buffers, bias, experts, activations, and x's dtype and device."""


@dataclass
class TimedLayer:
    """One way to multiply by a weight, for `qregistry bench`.

    Attributes:
        build: Makes a layer with its own copy of the weight.
        nbytes: About what one copy holds.
        tolerance: The relative error beyond which its result is wrong.
        as_input: Turns a float32 array into the layer's input, outside the timing.
        weight: The float32 matrix that the tolerance refers to, if not the unquantized one.
    """

    name: str
    build: Callable[[], Callable]
    nbytes: int
    tolerance: float
    as_input: Callable[[Array], object]
    weight: Array | None = None


class Backend(Runtime):
    """Registered under its framework's import name, in the entry-point group qregistry.backends.

    The abstract methods, with `Runtime`'s, are required. With them a backend can quantize,
    calibrate, save, load and update. Each of the others has a default that suits a simple
    framework, or else raises an error that names the missing feature.

    Attributes:
        library: The model library that builds its models.
        cpu_floats: The types in which it computes on a CPU.
    """

    name: str
    library: str | None = None
    cpu_floats: Collection[str] = FLOATS

    def __reduce__(self) -> tuple:
        return get_backend, (self.name,)  # copies and pickles of a model share the one backend

    # Required: tensors

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def on_device(self, device: object) -> Tensor:
        """A small float32 tensor on a device that the user named, such as `cpu` or `cuda:1`."""

    @abstractmethod
    def write(self, tensor: Tensor, array: Array) -> None:
        """Copy into a tensor, converting the type; on return the device holds the values."""

    # Required: float models

    @abstractmethod
    def linear(
        self, weight: Array, bias: Array | None = None, like: Tensor | None = None
    ) -> Module:
        """A new linear layer with a weight [N, K]: float32, or of the type and device of `like`."""

    @abstractmethod
    def modules(self, model: Module) -> Iterator[tuple[str, Module]]:
        """The model and every module in it, by name."""

    @abstractmethod
    def state(self, model: Module) -> Mapping[str, Tensor]:
        """The tensors that a checkpoint must fill. Tied ones are the same object."""

    @abstractmethod
    def parameters(self, layer: Module) -> Mapping[str, Tensor]:
        """A module's own parameters, by name."""

    @abstractmethod
    def slot(self, layer: Module, name: str) -> Slot | None:
        """A single float layer's slot; None if it is of no kind that can be quantized."""

    @abstractmethod
    def float_weight(self, layer: Module, expert: int | None = None) -> Tensor:
        """A view of a float layer's weight as [N, K]."""

    # Required: quantized layers

    @abstractmethod
    def allocate(self, layer: Module, buffers: BufferSpecs) -> None:
        """Make these the layer's only buffers, zeroed."""

    @abstractmethod
    def buffers(self, layer: Module) -> Buffers:
        """A module's own buffers, by name."""

    @abstractmethod
    def drop_weight(self, layer: Module) -> None:
        """Let go of the float weight."""

    @abstractmethod
    def adopt(self, layer: Module, method: object) -> None:
        """Give a layer the `quant_method`, and `method.apply(layer, x)` for its forward pass."""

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
        """Check the operands and `packing.run` them, for any leading dimensions of x.

        Gradients and the framework's compiler are dealt with here too.
        """

    # Optional: models

    def slots(self, model: Module) -> Iterator[Slot]:
        """Every float layer and stack of experts. The model itself may be one."""
        return filter(None, [self.slot(layer, name) for name, layer in self.modules(model)])

    def is_transposed(self, layer: Module | None) -> bool:
        """Whether a float layer holds its weight as [K, N]."""
        return False

    def bias(self, layer: Module) -> Tensor | None:
        return getattr(layer, "bias", None)

    def share_buffers(self, layer: Module, source: Module) -> None:
        """Make the buffers of `source` the layer's too, and keep them so in moves and copies."""
        raise self._lacks("tied quantized layers")

    def buffers_for(self, layer: Module, x: Tensor) -> Buffers:
        """A layer's buffers for one call. An offloaded layer's are uploaded to x's device."""
        return self.buffers(layer)

    def anchor(self, layer: Module) -> Tensor:
        """Any tensor on the device where a layer computes. Offloaded buffers lie elsewhere."""
        return self.buffers(layer)["codes"]

    def has_memory(self, tensor: Tensor) -> bool:
        """Whether there is memory behind all of a tensor's elements."""
        return bool(tensor.data_ptr())

    def revert(self, model: Module, name: str, weights: Sequence[Array]) -> None:
        """Make the slot of this name float again, with a weight [N, K] or each expert's."""
        raise self._lacks("calibration while loading")

    def backpropagate(self, loss_of: Callable[[Tensor], Tensor]) -> None:
        """Differentiate a function of a scalar zero. Tensors' hooks run; no parameter changes."""
        raise self._lacks("gradients, which a size target needs")

    def finish(self, model: Module) -> None:
        """Called once a model's layers have been replaced."""

    def expert_inputs(
        self, module: Module, leaf: str, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[int, Tensor]]:
        """What each expert of the stack `leaf` multiplies when its module gets these arguments."""
        raise self._lacks("calibration of experts in one parameter")

    # Optional: modes

    def full_precision(self) -> AbstractContextManager[None]:
        """For a while, no gradients, nor any mode that changes results, such as autocast."""
        return nullcontext()

    @contextmanager
    def evaluating(self, model: Module) -> Iterator[None]:
        """For a while, full precision and no dropout."""
        modules: list[Any] = [module for _, module in self.modules(model)]
        training = [module for module in modules if getattr(module, "training", False)]
        for module in training:  # `eval` may do more, such as switching Paddle's global mode
            module.training = False
        try:
            with self.full_precision():
                yield
        finally:
            for module in training:
                module.training = True

    def inference(self, like: Tensor) -> AbstractContextManager[None]:
        """For a while, no gradients, and the device of `like` is the current one."""
        return nullcontext()

    def is_compiling(self) -> bool:
        """Whether the framework's compiler is tracing the caller."""
        return False

    # Optional: GPUs

    def has_gpu(self) -> bool:
        return False

    def gpu_name(self, like: Tensor) -> str:
        raise self._lacks("GPU support")

    def move(self, thing: Movable, like: Tensor) -> Movable:
        """A tensor, or a module in place, on the device of `like`."""
        return thing

    def synchronize(self) -> None:
        """Wait for the current GPU."""

    def assert_in_range(self, ids: Tensor, count: int) -> None:
        """Have a GPU fail, without waiting for it, if an id is not one of `count` rows."""

    def capture(self, calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
        """Record a CUDA graph. The result replays it, and returns the device's seconds."""
        raise self._lacks("CUDA graphs")

    # Optional: tensor parallelism

    def rank(self, size: int) -> int:
        """This process's number among `size`, after joining them if that has not happened."""
        raise self._lacks("tensor parallelism")

    def join(self, y: Tensor, gather: bool) -> Tensor:
        """The ranks' results side by side along the last axis, or else their sum."""
        raise self._lacks("tensor parallelism")

    def hook(self, module: Module, before: Callable | None, after: Callable) -> None:
        """Pass a module's input through `before`, and its output through `after`."""
        raise self._lacks("tensor parallelism")

    def resize(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        """Give a model's tensor another shape, if it differs. Its values are then undefined."""
        if tuple(tensor.shape) != tuple(shape):
            raise self._lacks("tensor parallelism")

    # Optional: training and benchmarks

    def trainable_linear(self) -> Callable[..., Tensor]:
        """The function (matmuls, x, weight, bias) that runs a trainable layer under autograd."""
        raise self._lacks("quantized training")

    def bypassed_layers(self, model: Module) -> list[Module]:
        """The layers whose parent multiplies by their weight itself, and cannot be told not to."""
        return []

    def peers(self, weight: Array, scheme: Scheme, like: Tensor) -> Iterable[TimedLayer]:
        """Other kernels within the framework's reach that compete with a scheme on a device."""
        return ()

    def _lacks(self, feature: str) -> QuantizationError:
        return QuantizationError(f"the {self.name} backend has no {feature}")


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


def backend_of(model: object) -> Backend:
    """The backend of a framework's layer or tensor."""
    for cls in type(model).__mro__:
        if (root := cls.__module__.partition(".")[0]) in BACKENDS:
            return BACKENDS.get(root)
    raise QuantizationError(
        f"a torch Module or a Paddle Layer is expected, not a {type(model).__name__}"
    )
