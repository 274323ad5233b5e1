"""Text in, text out."""

from collections.abc import Callable
from os import PathLike
from typing import Any

from qregistry.backend import backend_of
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.loading.tokenizer import load_tokenizer, read_tokenizer

from .models import load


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
            f"generate cannot use {abbreviate(sorted(unused))} on a loaded model. Options for "
            "loading belong to qregistry.load, and those for sampling to model.generate"
        )
    remote = load_options.get("trust_remote_code", False)
    if tokenizer is None:
        tokenizer = load_tokenizer(model, trust_remote_code=remote)
    elif isinstance(tokenizer, str | PathLike):
        tokenizer = read_tokenizer(tokenizer, trust_remote_code=remote)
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
