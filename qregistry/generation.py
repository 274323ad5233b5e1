"""Text in, text out."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from .api import load
from .backend import backend_of
from .documents import read_document, utf8_folder
from .errors import QuantizationError, require, some

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_TOKENIZER_DOCUMENTS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
)


def load_tokenizer(model: Any, **options: Any) -> Any:
    """The tokenizer in the folder that a model came from."""
    applied = getattr(model, "qregistry", None)
    source = (applied and applied.folder) or getattr(model, "name_or_path", None)
    if not source:
        raise QuantizationError("the model has no tokenizer files")
    return _read_tokenizer(source, **options)


def _read_tokenizer(source: str | PathLike, **options: Any) -> Any:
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


def generate(
    model: Any,
    prompt: str,
    max_new_tokens: int = 64,
    *,
    chat: bool = False,
    tokenizer: Any = None,
    on_text: Callable[[str], None] | None = None,
    **load_options: Any,
) -> str:
    """Continue a prompt greedily, and return the new text.

    Args:
        model: A loaded model, or a folder or hub id to `load` with `load_options`.
        chat: Wrap the prompt in the model's chat template.
        tokenizer: A tokenizer, or its folder or hub id; by default the model's own.
        on_text: Called with each piece of text as soon as it is known.
    """
    if max_new_tokens < 1:
        raise QuantizationError(f"max_new_tokens is 1 or more, not {max_new_tokens}")
    if isinstance(model, str | PathLike):
        model = load(model, **load_options)
    elif unused := load_options.keys() - {"trust_remote_code"}:
        raise QuantizationError(
            f"generate cannot use {some(sorted(unused))} on a loaded model. Options for loading "
            "belong to qregistry.load, and those for sampling to model.generate"
        )
    remote = load_options.get("trust_remote_code", False)
    if tokenizer is None:
        tokenizer = load_tokenizer(model, trust_remote_code=remote)
    elif isinstance(tokenizer, str | PathLike):
        tokenizer = _read_tokenizer(tokenizer, trust_remote_code=remote)
    if chat:
        if not tokenizer.chat_template:
            raise QuantizationError("this model has no chat template; leave out --chat")
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=not chat)["input_ids"]
    if not ids:
        raise QuantizationError("the prompt is empty")
    tokens: list[int] = []
    shown = ""

    def show(final: bool = False) -> None:
        nonlocal shown
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        if final or not text.endswith("\ufffd"):  # else a character spans several tokens
            if on_text:
                on_text(text[len(shown) :])
            shown = text

    def emit(token: int) -> None:
        tokens.append(token)
        if on_text:
            show()

    backend_of(model).generate(model, ids, max_new_tokens, emit)
    show(final=True)
    return shown
