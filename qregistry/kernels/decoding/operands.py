"""What the step's kernels are given on any device: addresses and numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from qregistry.base.arrays import Tensor
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.runtime import Runtime

from .decoder import Matmul, Norm, Routing, Sizes

ACTIVATIONS = ("silu", "gelu_tanh")
NO_WINDOW = 1 << 30


class Rows(NamedTuple):
    """Some columns of a matrix. `stride` counts elements."""

    address: int
    stride: int


class Heads(NamedTuple):
    """Each row's queries, keys or values. A key head's begin `step` elements after the last's."""

    address: int
    stride: int
    step: int


class RawNorm(NamedTuple):
    weight: int = 0  # 0 where there is no norm
    epsilon: float = 0.0
    offset: float = 0.0

    @classmethod
    def of(cls, norm: Norm | None) -> "RawNorm":
        return cls(norm.weight.data_ptr(), norm.epsilon, norm.offset) if norm else cls()


class Cached(NamedTuple):
    """Keys or values. Floats have no fields and no table."""

    codes: int
    fields: int
    table: int


class AttentionOperands(NamedTuple):
    """
    Attributes:
        counter: An int32. Row `r` takes row `counter + r` of the rotary tables, and in the cache
            the slot `start + counter + r`. So no launch depends on the position.
    """

    q: Heads
    k: Heads
    v: Heads
    q_norm: RawNorm
    k_norm: RawNorm
    cos: int
    sin: int
    partner: int
    keys: Cached
    values: Cached
    capacity: int
    start: int
    counter: int
    window: int
    scaling: float


class StepKernels(ABC):
    """Vectors are contiguous and of the model's type, unless said otherwise.

    Attributes:
        most_rows: Of a prompt at a time, which bounds the memory for activations.
    """

    most_rows: int

    def __init__(self, sizes: Sizes, like: Tensor, runtime: Runtime) -> None:
        self.sizes = sizes
        self.like = like
        self.runtime = runtime
        self.buffers: dict[tuple, Tensor] = {}

    def buffer(self, role: str, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        """Uninitialized memory, the same in every block."""
        key = role, shape, dtype
        if key not in self.buffers:
            self.buffers[key] = self.runtime.empty(self.like, shape, dtype)
        return self.buffers[key]

    @abstractmethod
    def record(self, launch: Callable[[], None]) -> Callable[[], None]:
        """A function that runs the kernels that `launch` asks for, at each of its calls."""

    @abstractmethod
    def multiply(
        self, role: str, matmuls: tuple[Matmul, ...], x: Tensor, experts: Tensor | None = None
    ) -> list[Tensor]:
        """Each matmul's result, which the next call in this role may overwrite."""

    @abstractmethod
    def norm(
        self, rows: int, residual: int, delta: int, delta_norm: RawNorm, norm: RawNorm, out: int
    ) -> None:
        """Add `delta`, if there is one, to the residual, and normalize the sum into `out`."""

    @abstractmethod
    def attend(
        self, operands: AttentionOperands, codec: CacheCodec | None, rows: int, skip: int, out: int
    ) -> None:
        """Normalize, rotate and cache all rows. Those after the first `skip` then attend."""

    @abstractmethod
    def gate(self, activation: str, rows: int, width: int, gate: Rows, up: Rows, out: int) -> None:
        """`activation(gate) * up`."""

    @abstractmethod
    def route(
        self, routing: Routing, rows: int, logits: int, correction: int, experts: int, weights: int
    ) -> None:
        """Each row's int32 `experts` and float32 `weights`, [rows, top_k]."""

    @abstractmethod
    def mix(self, top_k: int, rows: int, results: int, weights: int, shared: int, out: int) -> None:
        """The weighted sum of each row's `top_k` results, plus its `shared` one if there is one."""

    @abstractmethod
    def widen(self, count: int, source: int, out: int, counter: int, advance: int) -> None:
        """Convert to float32, and add `advance` to the int32 `counter`."""
