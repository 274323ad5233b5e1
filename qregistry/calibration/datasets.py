"""The texts of a data set in JSON Lines or Parquet, with a `text` or a `messages` column.

Of a large one, only evenly spaced rows are decoded.
"""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError, abbreviate, error_context, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
COLUMNS = ("text", "messages")
MOST_BYTES = 16_000_000  # about four million tokens

Row = tuple[str, object]  # its place in the file, such as "line 7", and its cells


def json_rows(file: IO[str]) -> Iterator[Row]:
    """One to a line, or all in one array. Unlike Arrow's reader, this lets rows differ in type."""
    stride = _stride(os.fstat(file.fileno()).st_size)
    lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
    for number, line in islice(lines, 0, None, stride):
        is_array = line.lstrip().startswith("[")
        try:
            value = json.loads(line + file.read() if is_array else line.rstrip())
        except json.JSONDecodeError as error:
            place = number + error.lineno - 1
            raise QuantizationError(f"line {place} is not JSON: {error.msg}") from error
        yield from _numbered(value[::stride], stride) if is_array else [(f"line {number}", value)]


def parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    arrow = require("pyarrow", "parquet")
    try:
        table = require("pyarrow.parquet", "parquet").ParquetFile(file, buffer_size=1 << 20)
        names = table.schema_arrow.names
        if not (columns := [name for name in COLUMNS if name in names]):
            raise _no_column(names)
        # Only decoding tells the size, since a value that repeats is stored once.
        sample = next(table.iter_batches(256, columns=columns), None)
        stride = _stride(sample.nbytes * table.metadata.num_rows // len(sample)) if sample else 1
        batches = table.iter_batches(16 * stride, columns=columns, use_threads=False)
        rows = chain.from_iterable(batch[::stride].to_pylist() for batch in batches)
        yield from _numbered(rows, stride)
    except (OSError, arrow.ArrowException) as error:
        raise QuantizationError(f"cannot be read as Parquet: {error}") from error


def joined_text(rows: Iterable[Row], tokenizer: Any) -> str:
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
    return "\n\n".join(texts)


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


def _stride(size: int) -> int:
    return max(1, ceil_div(size, MOST_BYTES))


def _numbered(rows: Iterable[object], stride: int) -> Iterator[Row]:
    return ((f"row {1 + index * stride}", row) for index, row in enumerate(rows))


def _no_column(found: Iterable[str]) -> QuantizationError:
    return QuantizationError(
        f"it has no column named text or messages, only {abbreviate(list(found), 8)}; rename one"
    )
