"""Greedy decoding of a transformers model: by a fast step if it is Llama-style, else by its own."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qregistry.errors import QuantizationError, warn

from .blocks import Decoder, recognize
from .step import Step, prefill

ROOM = 1024  # the fewest tokens by which the cache grows
_verdicts: WeakKeyDictionary[Any, dict] = WeakKeyDictionary()
_proving = threading.Lock()


def generate(
    model: Any, prompt: list[int], max_new_tokens: int, emit: Callable[[int], None]
) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QuantizationError(f"a {type(model).__name__} does not generate text")
    ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode():
        decoder = recognize(model, len(prompt) + max_new_tokens)
        way: dict[str, Any] = {"streamer": _Streamer(emit)}
        if decoder and _proven(model, decoder):
            # transformers still turns the generation config into processors and stopping rules.
            way = {"custom_generate": partial(_decode, decoder, emit)}
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            **way,
        )


class _Streamer:
    def __init__(self, emit: Callable[[int], None]) -> None:
        self.emit, self.past_prompt = emit, False

    def put(self, tokens: Tensor) -> None:
        if self.past_prompt:
            for token in tokens.flatten().tolist():
                self.emit(token)
        self.past_prompt = True

    def end(self) -> None:
        pass


def _decode(
    decoder: Decoder,
    emit: Callable[[int], None],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> None:
    on_gpu, text, limit = input_ids.is_cuda, input_ids.cpu(), generation_config.max_length
    arrived = torch.empty(1, 1, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    logits, past = prefill(model, input_ids)
    step = None

    def advance(token: Tensor) -> Tensor:
        nonlocal step
        length = text.shape[1]
        if step is None or length == step.capacity:
            capacity = min(limit, length + max(length, ROOM))
            step = Step(decoder, step.cache if step else past, capacity)
            past.clear()
        return step(token)

    while True:
        token = logits_processor(input_ids, logits).argmax(-1, keepdim=True)
        if logits_processor:
            input_ids = torch.cat([input_ids, token], dim=1)
        arrived.copy_(token, non_blocking=True)
        if on_gpu:  # the next step runs while the host waits for this token and shows it
            copied = torch.cuda.current_stream(token.device).record_event()
            if text.shape[1] + 1 < limit:
                logits = advance(token)
            copied.synchronize()
        longer = torch.cat([text, arrived], dim=1)
        emit(int(arrived))
        if stopping_criteria(longer, None):
            return
        if not on_gpu:
            logits = advance(token)
        text = longer


def _proven(model: Any, decoder: Decoder) -> bool:
    """Whether a step gives the keys, values and logits of the model's own forward pass."""
    with _proving:
        verdicts, key = _verdicts.setdefault(model, {}), decoder.signature()
        if key not in verdicts:
            try:
                error = _step_error(model, decoder)
            except Exception as failure:  # users have GPUs and compilers that we do not
                warn(f"the fast decoding step gives way to transformers: {failure!r:.300}")
                error = math.inf
            if math.isnan(error):  # weights that are not loaded yet prove nothing either way
                return False
            verdicts[key] = error < 1
        return verdicts[key]


def _step_error(model: Any, decoder: Decoder) -> float:
    """The worst error at the last two positions of a fixed text, in tolerances."""
    length = 70 if decoder.device.type == "cuda" else 10  # more than one block of a GPU's keys
    vocabulary = decoder.embedding.num_embeddings
    ids = (torch.arange(length, device=decoder.device)[None] * 37 + 11) % vocabulary
    logits, past = prefill(model, ids)
    step = Step(decoder, [[each[:, :-2] for each in pair] for pair in past], length)
    step(ids[:, -2:-1])
    found = step(ids[:, -1:])  # on a GPU, the second call replays a graph
    first, later = decoder.tolerances()
    errors = [(found - logits).norm() / logits.norm() / later]
    for block, (ours, theirs) in enumerate(zip(step.cache, past, strict=True)):
        for a, b in zip(ours, theirs, strict=True):
            a, b = a[:, -2:].float(), b[:, -2:].float()
            errors.append((a - b).norm() / b.norm() / (later if block else first))
    return float(torch.stack(errors).max())
