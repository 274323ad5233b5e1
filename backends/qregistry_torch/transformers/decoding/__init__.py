"""Decoding a transformers model: by the fused step if that covers it, else by its own code."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    DynamicLayer,
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
    TopPLogitsWarper,
)

from qregistry.base.errors import QuantizationError
from qregistry.decoding import check, loop
from qregistry.decoding.describe import Description
from qregistry.loading.generation import (
    GREEDY,
    Emit,
    PrefixCache,
    Sampling,
    TokenStreamer,
    crop_library_cache,
)
from qregistry_torch_core.backend import BACKEND

from .library import STEP


def check_step(model: PreTrainedModel) -> None:
    with torch.inference_mode():
        check.check_step(model, STEP)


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
    options: dict[str, object] = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": max_new_tokens,
        "do_sample": not sampling.is_greedy,
        "num_beams": 1,
        "num_return_sequences": 1,
        "stop_strings": None,  # `emit` looks for them in the text
        **sampling.options(),
    }
    with torch.inference_mode():
        fused = check.checked(model, STEP, len(prompt) + max_new_tokens)
        with _seeded(sampling.seed, ids.device):
            if fused:  # transformers still turns the generation config into processors and rules
                decode = partial(_by_step, *fused, prompt, emit, prefix)
                model.generate(ids, custom_generate=decode, **options)
            else:
                _by_library(model, ids, emit, prefix, options)


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def _by_step(
    description: Description,
    modes: check.Modes,
    prompt: list[int],
    emit: Emit,
    prefix: PrefixCache | None,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **_: object,
) -> None:
    """The loop itself looks for the end of the text, which leaves at most a limit on the time."""
    others = [
        c for c in stopping_criteria if not isinstance(c, EosTokenCriteria | MaxLengthCriteria)
    ]

    def emit_or_stop(token: int) -> bool:
        return emit(token) or any(criterion(input_ids, None) for criterion in others)

    def process(ids: Tensor, scores: Tensor) -> Tensor:
        for each in logits_processor:
            if type(each) is TopPLogitsWarper:
                scores = loop.among_kept(BACKEND, partial(each, ids), scores, -torch.inf)
            else:
                scores = each(ids, scores)
        return scores

    sampler = loop.Sampler(
        loop.end_tokens(generation_config.eos_token_id),
        process if logits_processor else None,
        _draw if generation_config.do_sample else None,
    )
    count = generation_config.max_new_tokens
    loop.decode(description, modes, prompt, count, emit_or_stop, sampler, prefix)


def _draw(scores: Tensor) -> Tensor:
    return torch.multinomial(scores.softmax(-1), 1)


def _by_library(
    model: PreTrainedModel, ids: Tensor, emit: Emit, prefix: PrefixCache | None, options: dict
) -> None:
    prompt, streamer = ids[0].tolist(), TokenStreamer(emit)
    if cache := prefix.take(prompt, partial(crop_library_cache, DynamicLayer)) if prefix else None:
        is_renamed = "cache" in inspect.signature(model.forward).parameters  # in newer releases
        options |= {
            "cache" if is_renamed else "past_key_values": cache,
            "cache_implementation": None,
        }
    output = model.generate(
        ids,
        streamer=streamer,
        stopping_criteria=StoppingCriteriaList([streamer.stopping_criterion()]),
        return_dict_in_generate=bool(prefix),
        **options,
    )
    if prefix:
        filled = next((each for each in output.values() if type(each) is DynamicCache), None)
        prefix.put(prompt + streamer.tokens, filled)
