"""Batches of a model's inputs, from text, from the model itself or from the user."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike

import numpy as np

from qregistry.base.arrays import ceil_div, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.loading.tokenizer import load_tokenizer

from .harness import Harness
from .options import Calibration
from .text import is_text, read_text, read_texts, windows

MIN_TOKENS = 16384
TOKENS_PER_INPUT = 8
BATCH_TOKENS = 2048
SAMPLED_AT_ONCE = 64  # sequences


def batches_for(harness: Harness, options: Calibration, widest: int, cache: bool) -> list[object]:
    """`widest` is the largest layer's number of inputs; `cache` asks for all key positions."""
    data = options.data
    if not isinstance(data, str | PathLike):
        lone = isinstance(data, Mapping | np.ndarray) or harness.backend.is_tensor(data)
        data = [data] if lone or not isinstance(data, Iterable) else list(data)
        if not data:
            raise QuantizationError("calibration holds no batches")
        if not is_text(data):
            return _batches(harness, data)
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
        text = "\n\n".join(read_texts(data)) if isinstance(data, list) else read_text(data)
        tokenizer = options.tokenizer or load_tokenizer(harness.model)
        ids = windows(text, tokenizer, tokens, length)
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
    rng = np.random.default_rng(options.seed)
    ids = np.full((count, length), -1, np.int64)
    ids[:, 0] = rng.integers(harness.setting("vocab_size"), size=count)
    if isinstance(begin := harness.setting("bos_token_id"), int):  # texts come with it and without
        ids[::2, 1] = ids[::2, 0]
        ids[::2, 0] = begin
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


def _batches(harness: Harness, items: list[object]) -> list[object]:
    batches = [_as_batch(harness, item) for item in items]
    shapes: list[Sequence[int]] = []
    harness.map(lambda tensor: shapes.append(tensor.shape), batches)
    if shapes and all(0 in shape for shape in shapes):
        raise QuantizationError("the calibration batches are empty")
    return batches


def _as_batch(harness: Harness, item: object) -> object:
    """Loaders yield lists for tuples, and tokenizers their own kind of mapping."""

    def tensor(value: object) -> object:
        return harness.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(item, Mapping):
        return {key: tensor(value) for key, value in item.items()}
    return tuple(map(tensor, item)) if isinstance(item, list | tuple) else tensor(item)
