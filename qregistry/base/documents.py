"""JSON and YAML that other people wrote, within fixed limits."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from .errors import QuantizationError, error_context

MAX_JSON_BYTES = 64 << 20
MAX_YAML_BYTES = 256 << 10
MAX_VALUES = 2_000_000
MAX_YAML_VALUES = 100_000  # with aliases written out
MAX_DEPTH = 32


def read_document(path: Path) -> dict[str, Any]:
    """The mapping in a JSON or YAML file."""
    is_json = path.suffix.lower() == ".json"
    limit = MAX_JSON_BYTES if is_json else MAX_YAML_BYTES
    with error_context(path):
        try:
            with path.expanduser().open("rb") as file:
                data = file.read(limit + 1)
        except OSError as error:
            raise QuantizationError(f"cannot be read: {error.strerror}") from error
        if len(data) > limit:
            raise QuantizationError(f"larger than the limit of {limit >> 10} KiB")
        document = parse_json(data) if is_json else _parse_yaml(data)
        if not isinstance(document, dict):
            raise QuantizationError("must hold a mapping of keys to values")
        return document


def utf8_folder(folder: Path) -> Path:
    """`folder` for model libraries, which read JSON only as UTF-8 with no byte-order mark.

    If an editor has saved a file otherwise, this is a temporary folder of links and mended files.
    """
    marked = [path for path in (*folder.glob("*.json"), *folder.glob("*/*.json")) if _marked(path)]
    if not marked:
        return folder

    def link_or_mend(source: str, copy: str) -> None:
        if Path(source) in marked:
            data = Path(source).read_bytes()
            Path(copy).write_bytes(data.decode(json.detect_encoding(data)).encode())
        else:
            Path(copy).symlink_to(Path(source).absolute())

    temporary = tempfile.mkdtemp(prefix="qregistry-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    view = Path(temporary, folder.name)
    try:
        shutil.copytree(
            folder, view, ignore=shutil.ignore_patterns(".*"), copy_function=link_or_mend
        )
    except (OSError, UnicodeError) as error:
        raise QuantizationError(
            f"{marked[0]} has a byte-order mark or is not UTF-8; save it as plain UTF-8"
        ) from error
    return view


def _marked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return json.detect_encoding(file.read(4)) != "utf-8"
    except OSError:  # whoever needs the file will say so
        return False


def parse_json(text: str | bytes) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=_mapping)
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"the JSON does not parse: {error}") from error
    check_size(document)
    return document


def check_size(document: Any) -> None:
    def children(value: Any) -> Iterable:
        if isinstance(value, dict):
            return value.values()
        return value if isinstance(value, list | tuple) else ()

    _walk(document, children, MAX_VALUES)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if mapping[key] != value:
                raise QuantizationError(f"the key {key!r} is given twice, with different values")
    return mapping


def _parse_yaml(data: bytes) -> Any:
    def children(node: Any) -> Iterable:
        if isinstance(node, yaml.MappingNode):
            scalars = [(k, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)]
            _mapping([(k.value, v.value if v.id == "scalar" else id(v)) for k, v in scalars])
            return [part for pair in node.value for part in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else ()

    try:
        _walk(yaml.compose(data, yaml.SafeLoader), children, MAX_YAML_VALUES)
        return yaml.safe_load(data)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise QuantizationError(f"the YAML does not parse: {error}") from error


def _walk(root: Any, children: Callable[[Any], Iterable], most: int) -> None:
    level, seen = [root], 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            below += children(value)
            if seen + len(below) > most:
                raise QuantizationError(f"more than the limit of {most:,} values")
        if not below:
            return
        level, seen = below, seen + len(below)
    raise QuantizationError(f"nested deeper than the limit of {MAX_DEPTH} levels")
