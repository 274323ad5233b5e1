"""Greedy decoding of a transformers model: by a fused step if it is Llama-style, else its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qregistry.base.errors import QuantizationError
from qregistry.base.performance import warn_once

from .blocks import Decoder, NotCovered, recognize
from .check import check_step, passes
from .step import Step, prefill

__all__ = ["check_step", "generate"]

ROOM = 1024  # the fewest tokens by which the cache grows


def generate(
    model: Any, prompt: list[int], max_new_tokens: int, emit: Callable[[int], None]
) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QuantizationError(f"a {type(model).__name__} does not generate text")
    device = "cpu" if model.device.type == "meta" else model.device  # offloaded: hooks move it
    ids = torch.tensor([prompt], device=device)
    with torch.inference_mode():
        way: dict[str, Any] = {"streamer": _Streamer(emit)}
        if decoder := _usable_decoder(model, len(prompt) + max_new_tokens):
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


def _usable_decoder(model: Any, length: int) -> Decoder | None:
    try:
        decoder = recognize(model, length)
        return decoder if passes(model, decoder) else None
    except NotCovered as reason:
        name = type(model).__name__
        warn_once(f"this {name} decodes through transformers, not the faster fused step: {reason}")
        return None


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
