"""Decoding a paddleformers model: by the fused step if that covers it, else by its own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddleformers.generation import GenerationConfig
from paddleformers.generation.logits_process import TopKProcess, TopPProcess
from paddleformers.generation.stopping_criteria import StoppingCriteriaList
from paddleformers.transformers.cache_utils import DynamicCache, DynamicLayer

from qregistry.decoding import check, loop
from qregistry.loading.generation import (
    GREEDY,
    Emit,
    PrefixCache,
    Sampling,
    TokenStreamer,
    crop_library_cache,
)
from qregistry_paddle.backend import BACKEND

from .step import STEP


@paddle.no_grad()
def check_step(model: nn.Layer) -> None:
    check.check_step(model, STEP)


@paddle.no_grad()
def generate(
    model: nn.Layer,
    prompt: list[int],
    max_new_tokens: int,
    emit: Emit,
    sampling: Sampling = GREEDY,
    prefix: PrefixCache | None = None,
) -> None:
    fused = check.checked(model, STEP, len(prompt) + max_new_tokens)
    with _seeded(sampling.seed):
        if fused:
            sampler = _sampler(model, sampling, len(prompt), max_new_tokens)
            loop.decode(*fused, prompt, max_new_tokens, emit, sampler, prefix)
        else:
            _by_library(model, prompt, max_new_tokens, emit, sampling, prefix)


def _sampler(model: nn.Layer, sampling: Sampling, known: int, count: int) -> loop.Sampler:
    """The settings as the library's `generate` reads them, which takes no other loop."""
    options = sampling.options()
    config = model.generation_config or GenerationConfig.from_model_config(model.config)

    def setting(name: str) -> Any:
        own = options.get(name, getattr(config, name))
        return getattr(model.config, name, None) if own is None else own

    fewest = setting("min_new_tokens") or setting("min_length")
    names = "eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "no_repeat_ngram_size"
    process = model.get_logits_processor(
        min_length=known + fewest if fewest else None,
        max_length=known + count,
        repetition_penalty=setting("repetition_penalty"),
        **{name: setting(name) for name in names},
    )
    draw = partial(_draw, *map(setting, ("temperature", "top_k", "top_p")))
    return loop.Sampler(
        loop.end_tokens(setting("eos_token_id")),
        process if process._processors else None,
        None if sampling.is_greedy else draw,
    )


def _draw(
    temperature: float | None, top_k: int | None, top_p: float | None, scores: Tensor
) -> Tensor:
    chances = nn.functional.softmax(scores / (temperature or 1))
    if top_k:
        chances = TopKProcess(chances, top_k, 1)
    if top_p is not None and top_p < 1:
        chances = loop.among_kept(BACKEND, lambda kept: TopPProcess(kept, top_p, 1), chances, 0)
    return paddle.multinomial(chances)


def _by_library(
    model: nn.Layer,
    prompt: list[int],
    max_new_tokens: int,
    emit: Emit,
    sampling: Sampling,
    prefix: PrefixCache | None,
) -> None:
    ids = paddle.to_tensor([prompt])
    streamer = TokenStreamer(emit)
    crop = partial(crop_library_cache, DynamicLayer)
    cache = _prefill(model, ids, prefix.take(prompt, crop)) if prefix else None
    model.generate(
        input_ids=ids,
        attention_mask=paddle.ones_like(ids),
        past_key_values=cache,
        generation_config=model.generation_config,  # else config.json's end tokens would win
        max_new_tokens=max_new_tokens,
        decode_strategy="greedy_search" if sampling.is_greedy else "sampling",
        use_cache=True,
        streamer=streamer,
        stopping_criteria=StoppingCriteriaList([streamer.stopping_criterion()]),
        **sampling.options(),
    )
    if prefix:
        prefix.put(prompt + streamer.tokens, cache)


def _prefill(
    model: nn.Layer, ids: paddle.Tensor, cache: DynamicCache | None
) -> DynamicCache | None:
    """Add all but the last token to a cache. Given one, `generate` would read only the last."""
    start = cache.get_seq_length() if cache else 0
    end = ids.shape[1] - 1
    if start == end:
        return cache
    return model(
        input_ids=ids[:, start:end],
        position_ids=paddle.arange(start, end)[None],
        attention_mask=paddle.ones_like(ids[:, :end]),
        past_key_values=cache,
        use_cache=True,
        return_dict=True,
    ).past_key_values


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    states = {device: paddle.get_rng_state(device) for device in ("cpu", paddle.get_device())}
    paddle.seed(seed)
    try:
        yield
    finally:
        for device, state in states.items():
            paddle.set_rng_state(state, device)
