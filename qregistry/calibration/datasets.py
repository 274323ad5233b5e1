"""The texts of a data set in JSON Lines or Parquet, with a `text` or a `messages` column."""

import json
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from qregistry.base.errors import QuantizationError, abbreviate, error_context, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
COLUMNS = ("text", "messages")

Row = tuple[str, object]  # its place in the file, such as "line 7", and its cells


def json_rows(content: str) -> Iterator[Row]:
    """One to a line, or all in one array. Unlike Arrow's reader, this lets rows differ in type."""
    try:
        if content.lstrip().startswith("["):
            yield from _numbered(json.loads(content))
            return
    except json.JSONDecodeError as error:
        raise QuantizationError(f"line {error.lineno} is not JSON: {error.msg}") from error
    for number, line in enumerate(content.split("\n"), 1):  # splitlines also cuts within strings
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise QuantizationError(f"line {number} is not JSON: {error.msg}") from error


def parquet_rows(path: str | PathLike) -> Iterator[Row]:
    arrow = require("pyarrow", "torch")
    parquet = require("pyarrow.parquet", "torch")
    try:
        with Path(path).expanduser().open("rb") as stream:
            file = parquet.ParquetFile(stream)
            names = file.schema_arrow.names
            if not (columns := [name for name in COLUMNS if name in names]):
                raise _no_column(names)
            table = file.read(columns)
    except (OSError, arrow.ArrowException) as error:
        reason = getattr(error, "strerror", None) or error
        raise QuantizationError(f"cannot be read as Parquet: {reason}") from error
    yield from _numbered(table.to_pylist())


def texts_in(rows: Iterable[Row], tokenizer: Any) -> list[str]:
    """Each row's text, or else its messages in the chat template. Empty rows are left out."""
    texts = []
    columns: dict[str, object] = {}
    for place, row in rows:
        with error_context(place):
            if not isinstance(row, dict):
                raise QuantizationError(f'a row such as {{"text": "..."}} is expected: {row!r:.60}')
            columns |= row
            text = row.get("text")
            if not isinstance(text, str | None):
                raise QuantizationError(f"its text is not a string: {text!r:.60}")
            if not text and row.get("messages"):
                text = _conversation(row["messages"], tokenizer)
        if text:
            texts.append(text.encode(errors="replace").decode())  # JSON may hold half an emoji
    if columns and columns.keys().isdisjoint(COLUMNS):
        raise _no_column(columns)
    if not texts:
        raise QuantizationError("none of its rows holds text or messages")
    return texts


def _conversation(messages: object, tokenizer: Any) -> str:
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise QuantizationError(
            f'messages must be a list of {{"role": ..., "content": ...}}, not {messages!r:.60}'
        )
    if not getattr(tokenizer, "chat_template", None):
        raise QuantizationError(
            "it holds messages, and this model has no chat template; give it a text column"
        )
    # Parquet gives each message the fields of all the others, as nulls.
    messages = [
        {"content": ""} | {key: value for key, value in message.items() if value is not None}
        for message in messages
    ]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise QuantizationError(f"the chat template refuses these messages: {error}") from error


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and isinstance(message.get("role"), str)


def _numbered(rows: Iterable[object]) -> Iterator[Row]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _no_column(found: Iterable[str]) -> QuantizationError:
    return QuantizationError(
        f"it has no column named text or messages, only {abbreviate(list(found), 8)}; rename one"
    )
