"""Greedy decoding of a transformers model: by a fused step if it is Llama-style, else its own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from qregistry.base.errors import QuantizationError
from qregistry.base.performance import warn_once
from qregistry.loading.tokenizer import TokenStreamer

from .blocks import NotCovered, TorchDecoder, recognize
from .check import Modes, check_step, usable_modes
from .step import TorchStep, prefill

__all__ = ["check_step", "generate"]

ROOM = 1024  # the fewest tokens by which the cache grows


def generate(
    model: PreTrainedModel, prompt: list[int], max_new_tokens: int, emit: Callable[[int], None]
) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QuantizationError(f"a {type(model).__name__} does not generate text")
    device = "cpu" if model.device.type == "meta" else model.device  # offloaded: hooks move it
    ids = torch.tensor([prompt], device=device)
    with torch.inference_mode():
        # transformers still turns the generation config into processors and stopping rules.
        loop = _fused_loop(model, len(prompt) + max_new_tokens, emit)
        options = {"custom_generate": loop} if loop else {"streamer": TokenStreamer(emit)}
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            **options,
        )


def _fused_loop(
    model: PreTrainedModel, length: int, emit: Callable[[int], None]
) -> Callable | None:
    try:
        decoder = recognize(model, length)
        modes = usable_modes(model, decoder)
        return partial(_decode, decoder, modes, emit) if modes else None
    except NotCovered as reason:
        name = type(model).__name__
        warn_once(f"this {name} decodes through transformers, not the faster fused step: {reason}")
        return None


def _decode(
    decoder: TorchDecoder,
    modes: Modes,
    emit: Callable[[int], None],
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **_: object,
) -> None:
    on_gpu = input_ids.is_cuda
    text = input_ids.cpu()
    limit = generation_config.max_length
    arrived = torch.empty(1, 1, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    logits, past = prefill(model, input_ids)
    step = None

    def advance(token: Tensor) -> Tensor:
        nonlocal step
        length = text.shape[1]
        if step is None or length == step.capacity:
            capacity = min(limit, length + max(length, ROOM))
            step = TorchStep(decoder, step.cache if step else past, capacity, modes)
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
