"""One token through a decoder, on a cache that does not move."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.dispatch import KernelFailure, missing_package
from qregistry.kernels.runtime import Device, Runtime

from .decoder import Decoder, Norm

if TYPE_CHECKING:
    from .cpu import CpuStepKernels
    from .cuda import CudaStepKernels

Past = Sequence[Sequence[Tensor]]  # each block's keys and values, [key heads, tokens, head]


def kernels_for(device: Device) -> "type[CpuStepKernels | CudaStepKernels]":
    on_cpu = device.type == "cpu"
    if refusal := missing_package("numba") if on_cpu else cuda_refusal(device):
        raise KernelFailure(refusal)
    if on_cpu:
        from .cpu import CpuStepKernels

        return CpuStepKernels
    from .cuda import CudaStepKernels

    return CudaStepKernels


class Step:
    """Continues one text to at most `capacity` tokens. It shares no state with other texts.

    Attributes:
        rotation: `cos` and `sin` [capacity, head] and int32 `partner` [head]. A head's rotary
            embedding is `x * cos[position] + x[partner] * sin[position]`.
        residual: [1, hidden]. The caller puts a token's embedding here before each `run`.
    """

    def __init__(
        self, decoder: Decoder, rotation: Sequence[Tensor], past: Past, runtime: Runtime
    ) -> None:
        sizes, like = decoder.sizes, decoder.norm.weight
        length = past[0][0].shape[1]
        self.decoder = decoder
        self.rotation = rotation
        self.capacity = rotation[0].shape[0]
        self.kernels = kernels_for(runtime.device(like))(sizes, like, runtime)
        self.cache = runtime.empty(like, (len(past), 2, sizes.key_heads, self.capacity, sizes.head))
        for pages, pair in zip(runtime.array(self.cache), past, strict=True):
            pages[0, :, :length], pages[1, :, :length] = map(runtime.array, pair)
        self.pages = [(pair[0].data_ptr(), pair[1].data_ptr()) for pair in self.cache]
        self.position = runtime.tensor(np.array([length], np.int32), like)
        self.counter = runtime.array(self.position)
        self.zeros = runtime.tensor(np.zeros(sizes.hidden, np.float32), like, sizes.dtype)
        self.residual = runtime.empty(like, (1, sizes.hidden))
        self.normed = runtime.empty(like, (1, sizes.hidden))
        self.attended = runtime.empty(like, (1, sizes.heads * sizes.head))
        self.gated = runtime.empty(like, (1, sizes.inner))

    def run(self) -> Tensor:
        """The logits [1, vocabulary]. No launch depends on the position, so a graph can hold it."""
        kernels, normed = self.kernels, self.normed
        residual = self.residual.data_ptr()
        attended = self.attended.data_ptr()
        gated = self.gated.data_ptr()
        place = self.capacity, self.position.data_ptr()
        rotation = tuple(table.data_ptr() for table in self.rotation)

        def add_and_norm(delta: int, norm: Norm) -> Tensor:
            kernels.norm(residual, delta, norm.weight.data_ptr(), norm.epsilon, normed.data_ptr())
            return normed

        # `_held` keeps each matmul's result alive until the kernel that reads it is under way.
        delta = self.zeros.data_ptr()
        for block, page in zip(self.decoder.blocks, self.pages, strict=True):
            _held, qkv = block.qkv(add_and_norm(delta, block.attention_norm))
            norms = _head_norms(block.head_norms)
            kernels.attend(tuple(qkv), page + place, rotation, norms, block.scaling, attended)
            _held, (delta,) = block.out(self.attended)
            _held, (gate, up) = block.gate_up(add_and_norm(delta, block.mlp_norm))
            kernels.gate(gate, up, gated)
            _held, (delta,) = block.down(self.gated)
        (logits,), _ = self.decoder.head(add_and_norm(delta, self.decoder.norm))
        self.counter += 1
        return logits


def _head_norms(norms: tuple[Norm, ...]) -> tuple[int, float, int, float]:
    if not norms:
        return 0, 0.0, 0, 0.0
    q, k = norms
    return q.weight.data_ptr(), q.epsilon, k.weight.data_ptr(), k.epsilon
