"""Decoding a transformers model: by a fused step if it is Llama-style, else its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    DynamicLayer,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from qregistry.base.errors import QuantizationError
from qregistry.base.performance import warn_once
from qregistry.loading.generation import GREEDY, Emit, PrefixCache, Sampling, TokenStreamer

from .blocks import NotCovered, TorchDecoder, recognize
from .check import Modes, check_step, usable_modes
from .step import TorchStep, as_cache, cache_keyword, prefill

__all__ = ["check_step", "generate"]

ROOM = 1024  # the fewest tokens by which the cache grows


def generate(
    model: PreTrainedModel,
    prompt: list[int],
    max_new_tokens: int,
    emit: Emit,
    sampling: Sampling = GREEDY,
    prefix: PrefixCache | None = None,
) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QuantizationError(f"a {type(model).__name__} does not generate text")
    device = "cpu" if model.device.type == "meta" else model.device  # offloaded: hooks move it
    ids = torch.tensor([prompt], device=device)
    streamer = TokenStreamer(emit)
    options: dict[str, object] = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": max_new_tokens,
        "do_sample": not sampling.is_greedy,
        "num_beams": 1,
        "num_return_sequences": 1,
        "stop_strings": None,  # `emit` looks for them in the text
        "stopping_criteria": StoppingCriteriaList([streamer.stopping_criterion()]),
        **sampling.options(),
    }
    with torch.inference_mode():
        cache = prefix.take(prompt, DynamicLayer) if prefix else None
        # transformers still turns the generation config into processors and stopping rules.
        if loop := _fused_loop(model, len(prompt) + max_new_tokens):
            options["custom_generate"] = partial(loop, streamer.add, cache, bool(prefix))
        else:
            options |= {"streamer": streamer, **cache_keyword(model, cache)}
            options["return_dict_in_generate"] = bool(prefix)
            if cache:
                options["cache_implementation"] = None
        with _seeded(sampling.seed, ids.device):
            output = model.generate(ids, **options)
    if prefix:
        filled = next((each for each in output.values() if type(each) is DynamicCache), None)
        prefix.put(prompt + streamer.tokens, filled)


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def _fused_loop(model: PreTrainedModel, length: int) -> Callable | None:
    try:
        decoder = recognize(model, length)
        modes = usable_modes(model, decoder)
        return partial(_decode, decoder, modes) if modes else None
    except NotCovered as reason:
        name = type(model).__name__
        warn_once(f"this {name} decodes through transformers, not the faster fused step: {reason}")
        return None


def _decode(
    decoder: TorchDecoder,
    modes: Modes,
    emit: Emit,
    known: Cache | None,
    returns_cache: bool,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **_: object,
) -> dict[str, Cache]:
    on_gpu = input_ids.is_cuda
    text = input_ids.cpu()
    limit = generation_config.max_length
    arrived = torch.empty(1, 1, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    logits, past = prefill(model, input_ids, known)
    step = None

    def advance(token: Tensor) -> Tensor:
        nonlocal step, past
        length = text.shape[1]
        if step is None or length == step.capacity:
            capacity = min(limit, length + max(length, ROOM))
            step = TorchStep(decoder, past, capacity, modes)
            past = [tuple(pair) for pair in step.cache]  # frees the earlier copy
        return step(token)

    while True:
        scores = logits_processor(input_ids, logits)
        if generation_config.do_sample:
            token = torch.multinomial(scores.softmax(-1), 1)
        else:
            token = scores.argmax(-1, keepdim=True)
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
            return {"cache": as_cache(model, past, text.shape[1])} if returns_cache else {}
        if not on_gpu:
            logits = advance(token)
        text = longer
