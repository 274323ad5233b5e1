"""A decoder as the fused step sees it: blocks are data."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from qregistry.base.arrays import Tensor
from qregistry.kernels.cache.codec import CacheCodec
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel


@dataclass(eq=False)
class PackedMatmul:
    """`parts` own the memory of `buffers`, if those span several layers."""

    kernel: MatmulKernel
    buffers: Buffers
    bias: Tensor | None
    parts: object = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.kernel.layout.n, self.kernel.layout.k

    def __call__(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        return self.kernel(x, self.buffers, self.bias, experts)


@dataclass(eq=False)
class FloatMatmul:
    """`linear` is the framework's, and takes (x, weight, bias, transposed).

    Attributes:
        transposed: Whether the weight is [K, N].
    """

    linear: Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
    weight: Tensor
    bias: Tensor | None
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        a, b = self.weight.shape
        return (b, a) if self.transposed else (a, b)

    def __call__(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        return self.linear(x, self.weight, self.bias, self.transposed)


Matmul = PackedMatmul | FloatMatmul


class Norm(NamedTuple):
    """An RMSNorm whose gain is `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float


class CachePacking(NamedTuple):
    codec: CacheCodec
    tables: tuple[Tensor, Tensor]  # of keys and of values


class Attention(NamedTuple):
    """
    Attributes:
        qkv: Three matmuls, or one whose outputs are all of q, then of k, then of v.
        by_key_head: That one's outputs are instead each key head's queries, key and value.
        head_norms: Of queries and of keys, or none.
        rotary: Names the block's rotary table, where a model has several.
        window: How many tokens a token sees, itself included; 0 for all.
    """

    qkv: tuple[Matmul, ...]
    by_key_head: bool
    head_norms: tuple[Norm, ...]
    scaling: float
    rotary: str | None
    window: int
    packing: CachePacking | None
    out: Matmul


class Mlp(NamedTuple):
    """`down(activation(gate) * up)`. `gate_up` is two matmuls, or one that gives the gate first."""

    gate_up: tuple[Matmul, ...]
    activation: str
    down: Matmul


class Routing(NamedTuple):
    """A softmax over the logits of so many `experts`, of which the `top_k` largest are kept.

    The kept weights are divided by their sum or by `least_sum`, whichever is more. So 1 leaves
    them as they are. `dtype` is that of the router and its logits.
    """

    experts: int
    top_k: int
    least_sum: float
    dtype: str


class Experts(NamedTuple):
    router: Matmul
    routing: Routing
    correction: Tensor  # float32 [experts], added to the weights for choosing, and for nothing else
    stacks: Mlp
    shared: Mlp | None


class DecoderBlock(NamedTuple):
    attention_norm: Norm
    attention: Attention
    after_attention: Norm | None  # on a result, before it joins the residual
    mlp_norm: Norm
    mlp: Mlp | Experts
    after_mlp: Norm | None


class Sizes(NamedTuple):
    hidden: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    dtype: str

    @property
    def group(self) -> int:
        return self.heads // self.key_heads


class Rotation(NamedTuple):
    """A head's rotary embedding is `x * cos[token] + x[partner] * sin[token]`."""

    cos: Tensor  # float32 [tokens, head]
    sin: Tensor
    partner: Tensor  # int32 [head]


@dataclass
class Decoder:
    """A model's weights as they are now. It is made anew for each text, so it is never stale.

    Attributes:
        rotation: Takes a table's name, the positions, and the length that the text may reach.
    """

    sizes: Sizes
    blocks: list[DecoderBlock]
    norm: Norm
    head: Matmul
    rotation: Callable[[str | None, range, int], Rotation]

    def kernels(self) -> list[MatmulKernel]:
        """Of the packed matmuls that a step runs."""
        return [each.kernel for each in self._matmuls() if isinstance(each, PackedMatmul)]

    def weights(self) -> Iterator[Tensor]:
        for each in self._matmuls():
            yield from each.buffers.values() if isinstance(each, PackedMatmul) else [each.weight]

    def cache_layout(self) -> Hashable:
        """Equal for decoders that can continue each other's caches."""
        attentions = [block.attention for block in self.blocks]
        return self.sizes, tuple((a.window, a.packing and a.packing.codec) for a in attentions)

    def with_float_cache(self) -> "Decoder":
        blocks = [b._replace(attention=b.attention._replace(packing=None)) for b in self.blocks]
        return replace(self, blocks=blocks)

    def _matmuls(self) -> Iterator[Matmul]:
        yield self.head
        for block in self.blocks:
            yield from (*block.attention.qkv, block.attention.out)
            mlps = [block.mlp]
            if isinstance(block.mlp, Experts):
                yield block.mlp.router
                mlps = [block.mlp.stacks, *filter(None, [block.mlp.shared])]
            for mlp in mlps:
                assert isinstance(mlp, Mlp)
                yield from (*mlp.gate_up, mlp.down)
