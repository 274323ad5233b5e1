"""What the fused step needs from a model library, beyond its backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from functools import partial

from qregistry.base.arrays import Module, Tensor
from qregistry.kernels.decoding.step import Launch
from qregistry.layers.projections import Projections


class NotCovered(Exception):
    """Why the fused step cannot do all that the model's own code would."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotCovered(otherwise)


class StepLibrary(ABC):
    """
    Attributes:
        name: The library's top package.
        shared_code: Its modules whose layers all families use.
        packed_tables: The exact classes of quantized embeddings that at most scale their rows.
        qkv_by_key_head: Whether its `qkv_proj` gives each key head's queries, key and value.
    """

    name: str
    projections: Projections
    packed_tables: Collection[type]
    shared_code: Collection[str] = ()
    qkv_by_key_head = False

    @abstractmethod
    def require_plain_generation(self, model: Module) -> None:
        """Raise `NotCovered` if a setting or a mode, such as autocast, would be ignored."""

    @abstractmethod
    def hooks(self, module: Module) -> Collection[Callable]:
        """Those that a call of the module would run, and that may change something."""

    @abstractmethod
    def is_harmless(self, forward: Callable, module: Module, model: Module) -> bool:
        """Whether a forward pass that was set on one module computes what its class's does."""

    @abstractmethod
    def is_dense(self, parameter: Tensor) -> bool:
        """Whether it is neither sharded, nor another library's quantized tensor."""

    @abstractmethod
    def capture(self, like: Tensor, launch: Launch) -> Launch:
        """Run the launches once on the GPU of `like`, and record them as a CUDA graph."""

    def fetch(self, token: Tensor) -> Callable[[], int]:
        """Start to copy a token from a GPU. The result waits for it, and for no later work."""
        return partial(int, token.item())
