"""One token through a Llama-style decoder, on a cache that does not move."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from qregistry.kernels.dispatch import with_memory_retry
from qregistry_torch_core.runtime import RUNTIME

from .blocks import Decoder, Norm, layers_of

Past = Sequence[Sequence[Tensor]]  # each block's keys and values, [key heads, tokens, head]


def prefill(model: Any, ids: Tensor) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """The model's own pass over a prompt: the last logits, and each block's keys and values."""
    output = model(input_ids=ids, use_cache=True, logits_to_keep=1, return_dict=True)
    filled = next(each for each in output.values() if isinstance(each, Cache))  # its name varies
    # A layer that was moved keeps its place in transformers' cache.
    slots = (filled.layers[layer.self_attn.layer_idx] for layer in layers_of(model))
    return output.logits[:, -1].float(), [(slot.keys[0], slot.values[0]) for slot in slots]


class Step:
    """Continues one text to at most `capacity` tokens. It shares no state with other texts."""

    def __init__(self, decoder: Decoder, past: Past, capacity: int) -> None:
        self.decoder, self.capacity, sizes = decoder, capacity, decoder.sizes
        like, length = decoder.norm.weight, past[0][0].shape[1]
        self.cache = like.new_empty(len(past), 2, sizes.key_heads, capacity, sizes.head)
        for ours, theirs in zip(self.cache, past, strict=True):
            ours[:, :, :length] = torch.stack(list(theirs))
        self.pages = [(keys.data_ptr(), values.data_ptr()) for keys, values in self.cache]
        self.position = torch.tensor([length], dtype=torch.int32, device=like.device)
        self.rotation = _rotation(decoder, capacity)
        self.residual, self.normed, self.nothing = (like.new_zeros(1, sizes.hidden) for _ in "rnz")
        self.attended = like.new_empty(1, sizes.heads * sizes.head)
        self.gated = like.new_empty(1, sizes.inner)
        self.logits = like.new_empty(1, sizes.vocabulary, dtype=torch.float32)
        self.kernels = decoder.kernels.Kernels(sizes, like, RUNTIME)
        self.graph: Any = None
        self.awaits_capture = like.is_cuda and decoder.capture.possible

    def __call__(self, token: Tensor) -> Tensor:
        """The float32 logits after a token [1, 1], which the next call overwrites."""
        self.residual.copy_(self.decoder.embedding(token)[0])
        if self.graph:
            self.graph.replay()
        elif self.awaits_capture:
            self.awaits_capture = False
            self._run_and_capture()
        else:
            self._run()
        return self.logits

    def _run_and_capture(self) -> None:
        decoder = self.decoder
        residual, position = self.residual.clone(), self.position.clone()

        def capture() -> Any:
            try:
                return decoder.kernels.run_and_record(self._run, decoder.device)
            except Exception:  # the step may have run, on another stream
                torch.cuda.synchronize(decoder.device)
                self.residual.copy_(residual)
                self.position.copy_(position)
                raise

        try:
            self.graph = with_memory_retry(capture, RUNTIME.device(residual), RUNTIME)
        except Exception as error:
            if not decoder.capture.may_fall_back:
                raise
            self._run()  # raises in turn, if the fault was not the capture's
            decoder.capture.report(error, decoder.device)

    def _run(self) -> None:
        kernels, normed = self.kernels, self.normed
        residual, attended, gated = (
            t.data_ptr() for t in (self.residual, self.attended, self.gated)
        )
        place = self.capacity, self.position.data_ptr(), *(t.data_ptr() for t in self.rotation)

        def add_and_norm(delta: int, norm: Norm) -> Tensor:
            kernels.norm(residual, delta, norm.weight.data_ptr(), norm.epsilon, normed.data_ptr())
            return normed

        # `_held` keeps each product's result alive until the kernel that reads it is under way.
        delta = self.nothing.data_ptr()
        for block, page in zip(self.decoder.blocks, self.pages, strict=True):
            _held, qkv = block.qkv(add_and_norm(delta, block.attention_norm))
            norms = [value for n in block.head_norms for value in (n.weight.data_ptr(), n.epsilon)]
            kernels.attend(*qkv, *page, *place, *(norms or (0, 0.0) * 2), block.scaling, attended)
            _held, (delta,) = block.out(self.attended)
            _held, gate_up = block.gate_up(add_and_norm(delta, block.mlp_norm))
            kernels.gate(*gate_up, gated)
            _held, (delta,) = block.down(self.gated)
        (logits,), _ = self.decoder.head(add_and_norm(delta, self.decoder.norm))
        self.logits.copy_(logits)
        self.position += 1


def _rotation(decoder: Decoder, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """The model's rotary embedding as `x * cos[position] + x[partner] * sin[position]`.

    It is read off the model's own function, since models pair a head's columns in different ways.
    """
    like, size = decoder.norm.weight, decoder.sizes.head
    positions = torch.arange(capacity, device=like.device)[None]

    def rotate(vectors: Tensor, positions: Tensor) -> Tensor:
        x = vectors.to(like.dtype)[None, :, None].expand(-1, -1, positions.shape[1], -1)
        return decoder.rotate(x, x, *decoder.rotary(like, positions))[0][0]

    eye = torch.eye(size, device=like.device)
    mixing = rotate(eye, positions[:, :1] + 1000)[:, 0]  # where even slow pairs have turned
    partner = (mixing.abs() * (1 - eye)).argmax(0)
    leads = torch.arange(size, device=like.device) < partner
    a, b = rotate(torch.stack([leads, ~leads]), positions).to(like.dtype)
    return a.where(leads, b).contiguous(), b.where(leads, a).contiguous(), partner.int()
