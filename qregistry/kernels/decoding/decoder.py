"""A Llama-style decoder as the fused step sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from qregistry.base.arrays import Tensor
from qregistry.kernels.matmul.reference import MatmulKernel


class Linears(Protocol):
    """Linear layers that read the same row."""

    @property
    def matmuls(self) -> Sequence[MatmulKernel]: ...

    def __call__(self, x: Tensor, /) -> tuple[Sequence[Tensor], Sequence[int]]:
        """The results, and the address of each layer's output within them."""


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class DecoderBlock(NamedTuple):
    attention_norm: Norm
    qkv: Linears
    head_norms: tuple[Norm, ...]  # of queries and keys, or none
    scaling: float
    out: Linears
    mlp_norm: Norm
    gate_up: Linears
    down: Linears


class Sizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    head_norms: bool
    dtype: str


@dataclass
class Decoder:
    """A model's weights as they are now. It is made anew for each text, so it is never stale."""

    sizes: Sizes
    blocks: list[DecoderBlock]
    norm: Norm
    head: Linears

    def matmuls(self) -> list[MatmulKernel]:
        """The packed matmuls that a step runs."""
        groups = [each for b in self.blocks for each in (b.qkv, b.out, b.gate_up, b.down)]
        return [matmul for group in (*groups, self.head) for matmul in group.matmuls]

    def tolerances(self) -> tuple[float, float]:
        """The relative error that rounding alone can cause in the first block, and after it."""
        rounding = [matmul.layout for matmul in self.matmuls() if matmul.spec.quantize_inputs]
        if any(layout.scheme.input for layout in rounding):
            return 0.05, 0.35  # inputs that differ at all soon round to other codes
        if rounding:
            return 0.02, 0.2  # in small groups; thirty blocks in bfloat16 reach 0.06
        return (1e-4, 1e-3) if self.sizes.dtype == "float32" else (0.02, 0.1)
