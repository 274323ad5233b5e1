"""The fused step between torch's embedding and its logits, replayed as a graph on a GPU."""

import inspect
import threading
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from qregistry.kernels.decoding.step import Past, Step
from qregistry.kernels.dispatch import Candidate, Dispatcher
from qregistry_torch_core.runtime import RUNTIME

from .blocks import TorchDecoder, layers_of

GRAPH, FUSED = MODES = "CUDA graph", "fused"  # how a step is launched, fastest first
_capturing = threading.Lock()


def prefill(model: PreTrainedModel, ids: Tensor, cache: Cache | None = None) -> tuple[Tensor, Past]:
    """The model's own pass over a prompt: the last logits, and each block's keys and values."""
    new = ids[:, cache.get_seq_length() :] if cache else ids
    options = {"use_cache": True, "logits_to_keep": 1, "return_dict": True}
    output = model(input_ids=new, **options, **cache_keyword(model, cache))
    filled = next(each for each in output.values() if isinstance(each, Cache))  # its name varies
    # A layer that was moved keeps its place in transformers' cache.
    slots = (filled.layers[layer.self_attn.layer_idx] for layer in layers_of(model))
    return output.logits[:, -1].float(), [(slot.keys[0], slot.values[0]) for slot in slots]


def as_cache(model: PreTrainedModel, past: Past, length: int) -> DynamicCache:
    """The first tokens' keys and values, as transformers keeps them."""
    cache = DynamicCache()
    for layer, (keys, values) in zip(layers_of(model), past, strict=True):
        cache.update(keys[None, :, :length], values[None, :, :length], layer.self_attn.layer_idx)
    return cache


def cache_keyword(model: PreTrainedModel, cache: Cache | None) -> dict[str, Cache]:
    """Newer releases of transformers have renamed it."""
    if cache is None:
        return {}
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


class TorchStep(Step):
    """It runs in the first of `modes` that works, since a capture may lack memory at any time."""

    decoder: TorchDecoder
    residual: Tensor
    position: Tensor

    def __init__(
        self, decoder: TorchDecoder, past: Past, capacity: int, modes: Sequence[str] = MODES
    ) -> None:
        super().__init__(decoder, _rotation(decoder, capacity), past, RUNTIME)
        self.logits = self.residual.new_empty(1, decoder.sizes.vocabulary, dtype=torch.float32)
        self.modes = modes
        self.awaits_capture = self.residual.is_cuda and GRAPH in modes
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, token: Tensor) -> Tensor:
        """The float32 logits after a token [1, 1], which the next call overwrites."""
        self.residual.copy_(self.decoder.embedding(token)[0])
        if self.graph:
            self.graph.replay()
        elif self.awaits_capture:
            self.awaits_capture = False
            runs = {GRAPH: self._run_and_capture, FUSED: self._run}
            candidates = [Candidate(mode, runs[mode]) for mode in self.modes]
            Dispatcher("decoding").choose(None, candidates, RUNTIME.device(token), RUNTIME)
        else:
            self._run()
        return self.logits

    def _run(self) -> Tensor:
        return self.logits.copy_(self.run())

    def _run_and_capture(self) -> Tensor:
        """The first run compiles and sets up all that the step needs. A failure changes nothing."""
        device = self.decoder.device
        residual, position = self.residual.clone(), self.position.clone()
        try:
            graph = torch.cuda.CUDAGraph()
            with _capturing, torch.cuda.device(device):
                current, aside = torch.cuda.current_stream(), _capture_stream(device)
                aside.wait_stream(current)
                with torch.cuda.stream(aside):
                    self._run()
                    current.wait_stream(aside)
                    with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
                        self._run()
        except Exception:  # the step may have run, on the other stream
            torch.cuda.synchronize(device)
            self.residual.copy_(residual)
            self.position.copy_(position)
            raise
        self.graph = graph
        return self.logits


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _rotation(decoder: TorchDecoder, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Read off the model's own function, since models pair a head's columns in different ways."""
    like, size = decoder.norm.weight, decoder.sizes.head
    positions = torch.arange(capacity, device=decoder.device)[None]

    def rotate(vectors: Tensor, positions: Tensor) -> Tensor:
        x = vectors.to(like.dtype)[None, :, None].expand(-1, -1, positions.shape[1], -1)
        return decoder.rotate(x, x, *decoder.rotary(like, positions))[0][0]

    eye = torch.eye(size, device=decoder.device)
    mixing = rotate(eye, positions[:, :1] + 1000)[:, 0]  # where even slow pairs have turned
    partner = (mixing.abs() * (1 - eye)).argmax(0)
    leads = torch.arange(size, device=decoder.device) < partner
    a, b = rotate(torch.stack([leads, ~leads]), positions).to(like.dtype)
    return a.where(leads, b).contiguous(), b.where(leads, a).contiguous(), partner.int()
