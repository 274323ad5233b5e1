"""Batches of a model's inputs, from text, from the model itself or from the user."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from qregistry.base.arrays import ceil_div, to_numpy
from qregistry.base.errors import QuantizationError
from qregistry.loading.tokenizer import load_tokenizer

from .harness import Harness
from .options import Calibration
from .text import is_text, read_texts, windows

MIN_TOKENS = 16384
TOKENS_PER_INPUT = 8  # of the widest layer
SELF_SHARE = 8  # sampling is slow, and this part of the tokens brings most of their gain
QUICK_TOKENS = 256
SHORTEST, LONGEST = 16, 256  # tokens in a sequence
BATCH_TOKENS = 512, 2048  # the fewest and the most; a batch's logits are large
SAMPLED_AT_ONCE = 64  # sequences


def batches_for(
    harness: Harness, options: Calibration, widest: int, cache: bool, rare: bool = False
) -> list[object]:
    """The batches that the options describe.

    Args:
        widest: The largest layer's number of inputs.
        cache: Keys are wanted at all positions.
        rare: Rare inputs matter, as they do for static scales and for experts.
    """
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
    tokens, length = _amount(options, widest, rare)
    positions = harness.setting("max_position_embeddings") or length
    length = min(length, positions, max(tokens, 2))
    if data == "quick":
        ids = random_ids(harness, ceil_div(tokens, length), length, options)
    elif data == "self":
        ids = sample(harness, ceil_div(tokens, length), length, options)
    else:
        tokenizer = options.tokenizer or load_tokenizer(harness.model)
        texts = read_texts(data if isinstance(data, list) else [Path(data)], tokenizer)
        ids = windows("\n\n".join(texts), tokenizer, tokens, length)
    columns = {"input_ids": ids}
    if harness.setting("is_encoder_decoder"):
        columns["decoder_input_ids"] = ids
    elif cache and harness.setting("rope_parameters") and "position_ids" in harness.parameters:
        # Rotary embedding turns slow key channels only over many positions; their scales must know.
        starts = np.linspace(0, positions - ids.shape[1], len(ids), dtype=np.int64)
        columns["position_ids"] = starts[:, None] + np.arange(ids.shape[1])
    # The first batch also serves for trial runs, so it is a small one.
    cuts = range(1, len(ids), max(1, np.clip(ids.size // 8, *BATCH_TOKENS) // length))
    parts = zip(*(np.split(column, cuts) for column in columns.values()), strict=True)
    return [dict(zip(columns, map(harness.tensor, part), strict=True)) for part in parts]


def random_ids(harness: Harness, count: int, length: int, options: Calibration) -> np.ndarray:
    """[count, length] tokens by Zipf's law, as most vocabularies begin with their commonest."""
    if not isinstance(size := harness.setting("vocab_size"), int):
        raise QuantizationError(
            f"a {type(harness.model).__name__} names no vocab_size to draw tokens from; calibrate "
            "it on batches of its inputs"
        )
    offset = 20  # the very first are special tokens, and no likelier than those after them
    logs = np.random.default_rng(options.seed).uniform(0, np.log1p(size / offset), (count, length))
    ids = (offset * np.expm1(logs)).astype(np.int64)
    if isinstance(begin := harness.setting("bos_token_id"), int) and begin < size:
        ids[::2, 0] = begin  # texts come with it and without
    return ids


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
            drawn = draw(to_numpy(logits[:, -1]), rng)
            rows[:, at] = np.where(rows[:, at] < 0, drawn, rows[:, at])
            options.progress("sampling", number * length + at + 1, len(rounds) * length)
    return ids


def draw(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One token for each row of logits, at temperature 1."""
    drawn = []
    for row, share in zip(logits, rng.random(len(logits), np.float32), strict=True):
        mass = np.exp(row - row.max()).cumsum()
        drawn.append(np.searchsorted(mass, share * mass[-1]))
    return np.array(drawn)


def _amount(options: Calibration, widest: int, rare: bool) -> tuple[int, int]:
    """The tokens in all, and those of one sequence."""
    plenty = max(MIN_TOKENS, TOKENS_PER_INPUT * widest)
    if options.is_quick:
        return options.tokens or QUICK_TOKENS, options.length or SHORTEST
    if not (isinstance(options.data, str) and options.data == "self"):
        return options.tokens or plenty, options.length or LONGEST
    tokens = options.tokens or (plenty if rare else plenty // SELF_SHARE)
    # Many short texts are more varied than a few long ones, and take fewer steps.
    return tokens, options.length or int(np.clip(tokens // 32, SHORTEST, LONGEST))


def _cannot_sample(harness: Harness) -> QuantizationError:
    return QuantizationError(
        f"only a causal language model can write its own text, and a {type(harness.model).__name__}"
        " cannot; calibrate it with quick, on a text file or on batches of its inputs"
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
