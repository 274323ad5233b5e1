"""Decoding a paddleformers model, by its own `generate`."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle import nn
from paddleformers.generation.stopping_criteria import StoppingCriteriaList
from paddleformers.transformers.cache_utils import DynamicCache, DynamicLayer

from qregistry.loading.generation import GREEDY, Emit, PrefixCache, Sampling, TokenStreamer


def generate(
    model: nn.Layer,
    prompt: list[int],
    max_new_tokens: int,
    emit: Emit,
    sampling: Sampling = GREEDY,
    prefix: PrefixCache | None = None,
) -> None:
    ids = paddle.to_tensor([prompt])
    streamer = TokenStreamer(emit)
    cache = _prefill(model, ids, prefix.take(prompt, DynamicLayer)) if prefix else None
    with _seeded(sampling.seed):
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


@paddle.no_grad()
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
