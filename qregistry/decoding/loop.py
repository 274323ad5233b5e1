"""The generation loop."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import Tensor, namespace
from qregistry.kernels.decoding.cache import StepCache
from qregistry.kernels.decoding.step import Step
from qregistry.kernels.runtime import Runtime
from qregistry.loading.generation import Emit, PrefixCache

from .check import Modes, captures_of
from .describe import Description


class Sampler(NamedTuple):
    """A generation config, in the library's own functions, so that a seed gives its text.

    Attributes:
        process: From the text's ids [1, tokens] and the logits to scores; None if they are equal.
        draw: From scores to a token [1, 1]; None for the best.
    """

    end_tokens: Collection[int]
    process: Callable[[Tensor, Tensor], Tensor] | None
    draw: Callable[[Tensor], Tensor] | None


def end_tokens(setting: int | list | None) -> set[int]:
    """From a generation config's `eos_token_id`, which may nest lists."""
    if isinstance(setting, list | tuple):
        return set().union(*map(end_tokens, setting))
    return set() if setting is None else {int(setting)}


def among_kept(
    runtime: Runtime, narrow: Callable[[Tensor], Tensor], scores: Tensor, dropped: float
) -> Tensor:
    """A library's top-p on what its top-k left. A CPU would sort for longer than a token takes."""
    if runtime.device(scores).type != "cpu":
        return narrow(scores)
    values = runtime.array(scores)
    kept = np.flatnonzero(values != dropped)
    values[:, kept] = runtime.array(narrow(runtime.tensor(values[:, kept], scores)))
    return scores


def decode(
    description: Description,
    modes: Modes,
    prompt: list[int],
    count: int,
    emit: Emit,
    sampler: Sampler,
    prefix: PrefixCache | None,
) -> None:
    library, like = description.library, description.decoder.norm.weight
    backend = library.projections.backend
    on_gpu = backend.device(like).type != "cpu"
    tokens, limit = list(prompt), len(prompt) + count
    step = _read(description, modes, tokens, limit, prefix)
    logits = backend.array(step.logits)
    ids, token = (backend.tensor(np.array([each], np.int64), like) for each in (prompt, [0]))
    chosen = backend.array(token)
    while True:
        scores = sampler.process(ids, step.logits) if sampler.process else step.logits
        if sampler.draw:
            chosen[...] = backend.array(sampler.draw(scores))
        else:
            chosen[...] = (logits if scores is step.logits else backend.array(scores)).argmax()
        if sampler.process:
            ids = backend.tensor(
                namespace(chosen).concat([backend.array(ids), chosen], axis=1), like
            )
        is_last = len(tokens) + 1 == limit
        continues = len(tokens) < step.limit and not is_last
        if on_gpu:  # the next step runs while the host waits for this token and shows it
            arrival = library.fetch(token)
            if continues:
                step.run(description.embedding(token))
        tokens.append(arrival() if on_gpu else chosen.item())
        if emit(tokens[-1]) or tokens[-1] in sampler.end_tokens or is_last:
            break
        if not continues:
            step = _read(description, modes, tokens, limit, None)
            logits = backend.array(step.logits)
        elif not on_gpu:
            step.run(description.embedding(token))
    if prefix:
        prefix.put(tokens, step.cache)


def _read(
    description: Description, modes: Modes, text: list[int], limit: int, prefix: PrefixCache | None
) -> Step:
    """A step that has run this text. Its limit is lower if the text must then be read anew."""
    decoder, backend = description.decoder, description.library.projections.backend
    is_long = len(text) > description.original_context
    cache = StepCache(decoder, backend, is_long)
    cache = (prefix and prefix.take(text, cache.can_resume)) or cache
    reach = limit if is_long else int(min(limit, description.original_context))
    step = Step(decoder, cache, reach, captures_of(description, modes))
    rows = step.kernels.most_rows
    for start in range(cache.length, len(text), rows):
        ids = backend.tensor(np.array([text[start : start + rows]], np.int64), decoder.norm.weight)
        step.run(description.embedding(ids))
    return step
