"""Batches of a model's inputs, from text, from the model itself or from the user."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import ceil_div, to_numpy
from ..errors import QuantizationError
from ..generation import load_tokenizer
from .harness import Harness
from .options import Calibration

MIN_TOKENS, TOKENS_PER_INPUT = 16384, 8
BATCH_TOKENS = 2048
SAMPLED_AT_ONCE = 64  # sequences


def read_text(path: str | PathLike) -> str:
    try:
        return Path(path).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise QuantizationError(f"{path!s:.200} cannot be read: {reason}") from error


def tokenize(text: str, tokenizer: Any) -> np.ndarray:
    return np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)


def batches_for(harness: Harness, options: Calibration, widest: int, cache: bool) -> list[Any]:
    """`widest` is the largest layer's number of inputs; `cache` asks for all key positions."""
    data = options.data
    if not isinstance(data, str | PathLike):
        lone = isinstance(data, Mapping | np.ndarray | harness.framework.Tensor)
        data = [data] if lone or not isinstance(data, Iterable) else list(data)
        if not data:
            raise QuantizationError("calibration holds no batches")
        if not all(isinstance(item, str) for item in data):
            return [_as_batch(harness, item) for item in data]
    if "input_ids" not in harness.parameters:
        raise QuantizationError(
            f"a {type(harness.model).__name__} takes no text; calibrate it on batches of its inputs"
        )
    positions = harness.setting("max_position_embeddings") or options.length
    tokens = options.tokens or max(MIN_TOKENS, TOKENS_PER_INPUT * widest)
    length = min(options.length, positions, max(tokens, 2))
    if data == "self":
        ids = sample(harness, ceil_div(tokens, length), length, options)
    else:
        text = "\n\n".join(data) if isinstance(data, list) else read_text(data)
        tokenizer = options.tokenizer or load_tokenizer(harness.model)
        ids = _windows(text, tokenizer, ceil_div(tokens, length), length)
    columns = {"input_ids": ids}
    if harness.setting("is_encoder_decoder"):
        columns["decoder_input_ids"] = ids
    elif cache and harness.setting("rope_parameters") and "position_ids" in harness.parameters:
        # Rotary embedding turns slow key channels only over many positions; their scales must know.
        starts = np.linspace(0, positions - ids.shape[1], len(ids), dtype=np.int64)
        columns["position_ids"] = starts[:, None] + np.arange(ids.shape[1])
    # The first batch also serves for trial runs, so it is a small one.
    cuts = range(1, len(ids), max(1, BATCH_TOKENS // length))
    parts = zip(*(np.split(column, cuts) for column in columns.values()), strict=True)
    return [dict(zip(columns, map(harness.tensor, part), strict=True)) for part in parts]


def sample(harness: Harness, count: int, length: int, options: Calibration) -> np.ndarray:
    """[count, length] tokens from the model's own distribution, each row after a random prompt."""
    if harness.setting("is_encoder_decoder") or not hasattr(harness.model, "generate"):
        raise _cannot_sample(harness)
    rng, ids = np.random.default_rng(options.seed), np.full((count, length), -1, np.int64)
    ids[:, 0] = rng.integers(harness.setting("vocab_size"), size=count)
    if isinstance(begin := harness.setting("bos_token_id"), int):  # texts come with it and without
        ids[::2, 1], ids[::2, 0] = ids[::2, 0], begin
    keyword = "cache" if "cache" in harness.parameters else "past_key_values"
    rounds = np.array_split(ids, ceil_div(count, SAMPLED_AT_ONCE))
    for number, rows in enumerate(rounds):
        cache = None
        for at in range(1, length):
            logits, cache = harness.logits(rows[:, at - 1 : at], use_cache=True, **{keyword: cache})
            if cache is None:
                raise _cannot_sample(harness)
            logits = to_numpy(logits[:, -1])
            mass = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
            drawn = (mass < rng.random((len(rows), 1), np.float32) * mass[:, -1:]).sum(axis=1)
            rows[:, at] = np.where(rows[:, at] < 0, drawn, rows[:, at])
            options.progress("sampling", number * length + at + 1, len(rounds) * length)
    return ids


def _cannot_sample(harness: Harness) -> QuantizationError:
    return QuantizationError(
        f"only a causal language model can write its own text, and a {type(harness.model).__name__}"
        " cannot; calibrate it on a text file or on batches of its inputs"
    )


def _windows(text: str, tokenizer: Any, count: int, length: int) -> np.ndarray:
    """At most `count` windows, spread over the text."""
    spare = 16 * count * length  # characters; tokenizing a whole corpus would take long
    if len(text) > 2 * spare:
        starts = range(0, len(text), len(text) // count)
        text = "\n\n".join(text[start : start + spare // count] for start in starts)
    ids = tokenize(text, tokenizer)
    if not text.strip() or not len(ids):
        raise QuantizationError("the calibration text is empty")
    length = min(length, len(ids))
    firsts = np.linspace(0, len(ids) - length, min(count, ceil_div(len(ids), length)), dtype=int)
    windows = ids[firsts[:, None] + np.arange(length)]
    if ids[0] == getattr(tokenizer, "bos_token_id", None):
        windows[:, 0] = ids[0]
    return windows


def _as_batch(harness: Harness, item: Any) -> Any:
    """Loaders yield lists for tuples, and tokenizers their own kind of mapping."""

    def tensor(value: Any) -> Any:
        return harness.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(item, Mapping):
        return {key: tensor(value) for key, value in item.items()}
    return tuple(map(tensor, item)) if isinstance(item, list | tuple) else tensor(item)
