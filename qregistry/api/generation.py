"""Text in, text out."""

import re
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.loading.library import language_library
from qregistry.loading.tokenizer import load_tokenizer, read_tokenizer

from .loading import load


def generate(
    model: Module | str | PathLike,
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
        loaded = load(model, **load_options)
    elif unused := load_options.keys() - {"trust_remote_code"}:
        raise QuantizationError(
            f"generate cannot use {abbreviate(sorted(unused))} on a loaded model. Options for "
            "loading belong to qregistry.load, and those for sampling to model.generate"
        )
    else:
        loaded = model
    remote = load_options.get("trust_remote_code", False)
    if tokenizer is None:
        tokenizer = load_tokenizer(loaded, trust_remote_code=remote)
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
    context = [] if chat else ids  # a reply continues no text
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    stream = _TextStream(decode, context, on_text) if on_text else None
    tokens: list[int] = []

    def emit(token: int) -> None:
        tokens.append(token)
        if stream:
            stream.add(token)

    language_library(loaded).generate(loaded, ids, max_new_tokens, emit)
    if stream:
        stream.flush()
    return _added(decode(context), decode([*context, *tokens]))


class _TextStream:
    """Turns tokens into text one by one.

    A token's text depends on the one before it, above all for its leading space. So the tokens
    that last gave some text are decoded again with the new ones, and all before them are dropped.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], context: list[int], on_text: Callable[[str], None]
    ) -> None:
        self.decode = decode
        self.on_text = on_text
        self.context = context
        self.waiting: list[int] = []

    def add(self, token: int) -> None:
        self.waiting.append(token)
        text = self._waiting_text()
        if text.endswith("\ufffd"):  # a character spans several tokens
            return
        if text:
            self.context = self.waiting
            self.waiting = []
        self.on_text(text)

    def flush(self) -> None:
        self.on_text(self._waiting_text())

    def _waiting_text(self) -> str:
        return _added(self.decode(self.context), self.decode([*self.context, *self.waiting]))


def _added(before: str, after: str) -> str:
    """What `after` has beyond `before`, whose spaces a tokenizer may since have tidied away."""
    if after.startswith(before):
        return after[len(before) :]
    visible = len("".join(before.split()))
    return re.sub(rf"^(\s*\S){{0,{visible}}}", "", after)
