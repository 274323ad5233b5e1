"""Text for calibration and evaluation: from files or strings to windows of tokens."""

import os
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError, error_context

from .datasets import JSON_SUFFIXES, joined_text, json_rows, parquet_rows

FEWEST_TOKENS, FEWEST_DISTINCT = 256, 8  # less would set scales that clip ordinary inputs
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{0,6}|.{1,200}\.(txt|jsonl|parquet)")


def read_text(path: str | PathLike, tokenizer: Any = None) -> str:
    """A text file, or the rows of a data set. Messages need a `tokenizer` with a chat template."""
    suffix = Path(path).suffix.lower()
    try:
        place = Path(path).expanduser()
        if suffix == ".parquet":
            with place.open("rb") as binary, error_context(path):
                return joined_text(parquet_rows(binary), tokenizer)
        with place.open(encoding="utf-8-sig") as file, error_context(path):
            text = (
                joined_text(json_rows(file), tokenizer) if suffix in JSON_SUFFIXES else file.read()
            )
    except QuantizationError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise QuantizationError(f"{path!s:.200} cannot be read: {reason}") from error
    if text.count("\0") > len(text) // 10:  # UTF-16 may pass for UTF-8
        raise QuantizationError(f"{path} cannot be read: it is not UTF-8 text")
    return text


def is_text(items: Sequence[object]) -> bool:
    return all(isinstance(item, str | PathLike) for item in items)


def read_texts(items: Sequence[str | PathLike], tokenizer: Any = None) -> list[str]:
    """Paths are read. So are strings, if every one is a file's name; else each is a text."""
    strings = [item for item in items if isinstance(item, str)]
    are_names = all(map(_is_file_name, strings))
    return [
        item if isinstance(item, str) and not are_names else read_text(item, tokenizer)
        for item in items
    ]


def tokenize(text: str, tokenizer: Any) -> np.ndarray:
    ids = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    # A chat template and its tokenizer may each begin the text.
    is_begun_twice = ids[:2].tolist() == 2 * [getattr(tokenizer, "bos_token_id", None)]
    return ids[1:] if is_begun_twice else ids


def windows(text: str, tokenizer: Any, tokens: int, length: int) -> np.ndarray:
    """Windows of at most `length`, spread over the text, with about `tokens` in all."""
    count = ceil_div(tokens, length)
    spare = 16 * count * length  # characters; tokenizing a whole corpus would take long
    if len(text) > 2 * spare:
        starts = range(0, len(text), len(text) // count)
        text = "\n\n".join(text[start : start + spare // count] for start in starts)
    ids = tokenize(text, tokenizer) if text.strip() else np.empty(0, np.int64)
    _check_enough(ids, min(tokens, FEWEST_TOKENS))
    length = min(length, len(ids))
    firsts = np.linspace(0, len(ids) - length, min(count, ceil_div(len(ids), length)), dtype=int)
    found = ids[firsts[:, None] + np.arange(length)]
    if ids[0] == getattr(tokenizer, "bos_token_id", None):
        found[:, 0] = ids[0]
    return found


def _check_enough(ids: np.ndarray, fewest: int) -> None:
    distinct = len(np.unique(ids))
    if not len(ids):
        fault = "is empty"
    elif len(ids) < fewest:
        fault = f"has {len(ids)} of the {fewest} tokens that are needed at least"
    elif distinct < min(fewest, FEWEST_DISTINCT):
        fault = f"only repeats {distinct} token(s)"
    else:
        return
    raise QuantizationError(
        f"the calibration text {fault}; give some pages of text like the model's inputs, or pass "
        "self to let the model write its own"
    )


def _is_file_name(string: str) -> bool:
    """A name with a suffix counts even if the file is missing, so that a typo is reported."""
    return bool(_FILE_NAME.fullmatch(string)) or os.path.isfile(os.path.expanduser(string))
