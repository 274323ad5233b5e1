"""The tokenizer that belongs to a model."""

from os import PathLike
from pathlib import Path
from typing import Any

from qregistry.base.documents import read_document, utf8_folder
from qregistry.base.errors import QuantizationError, require

from .state import QuantizationState

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_TOKENIZER_DOCUMENTS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
)


def load_tokenizer(model: object, **options: Any) -> Any:
    """The tokenizer in the folder that a model came from."""
    source = QuantizationState.of(model).folder or getattr(model, "name_or_path", None)
    if not source:
        raise QuantizationError("the model has no tokenizer files")
    return read_tokenizer(source, **options)


def read_tokenizer(source: str | PathLike, **options: Any) -> Any:
    """From a folder or a hub id."""
    folder = Path(source).expanduser()
    is_local = folder.is_dir()
    if is_local and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES):
        raise QuantizationError(f"{source} has no tokenizer files")
    options.setdefault("trust_remote_code", False)
    readable = utf8_folder(folder) if is_local else source
    try:
        return require("transformers", "torch").AutoTokenizer.from_pretrained(readable, **options)
    except (OSError, ValueError) as error:
        for path in (folder / name for name in _TOKENIZER_DOCUMENTS if (folder / name).exists()):
            read_document(path)  # unlike transformers, this names the file that is damaged
        raise QuantizationError(f"the tokenizer of {source} does not load: {error}") from error
