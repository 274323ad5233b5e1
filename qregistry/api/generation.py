"""Text in, text out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any, TypeAlias

from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError, abbreviate, warn
from qregistry.loading.generation import PrefixCache, Sampling
from qregistry.loading.library import language_library
from qregistry.loading.state import QuantizationState
from qregistry.loading.tokenizer import load_tokenizer, read_tokenizer

from .loading import load
from .streaming import TextStream

Messages: TypeAlias = Sequence[Mapping[str, object]]
Prompt: TypeAlias = str | Messages


def generate(
    model: Module | str | PathLike,
    prompt: Prompt | Sequence[Prompt],
    max_new_tokens: int = 64,
    *,
    chat: bool = False,
    system: str | None = None,
    stop: str | Sequence[str] | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    tokenizer: Any = None,
    on_text: Callable[[str], None] | None = None,
    **load_options: Any,
) -> str | list[str]:
    """Continue a text or answer a conversation, and return the new text.

    It is greedy unless a `temperature` above 0, `top_p` or `top_k` is given. Sampling options
    that are left out come from the model's generation config.

    Args:
        model: A loaded model, or a folder or hub id to `load` with `load_options`.
        prompt: A text, or messages with a `role` and `content`. A list of prompts gives a list.
        chat: Take a text as a user's message.
        system: A system prompt. It implies `chat`.
        stop: The text ends before the first of these; by default, the generation config's.
        seed: Makes sampling repeat, and leaves the framework's random state as it was.
        tokenizer: A tokenizer, or its folder or hub id; by default the model's own.
        on_text: Called with each piece of text as soon as it is known.
    """
    if not isinstance(max_new_tokens, Integral) or max_new_tokens < 1:
        raise QuantizationError(f"max_new_tokens is 1 or more, not {max_new_tokens!r}")
    sampling = Sampling(temperature, top_p, top_k, repetition_penalty, seed)
    if isinstance(model, str | PathLike):
        loaded = load(model, **load_options)
    elif unused := load_options.keys() - {"trust_remote_code"}:
        raise QuantizationError(
            f"generate cannot use {abbreviate(sorted(unused))} on a loaded model. Options for "
            "loading belong to qregistry.load, and others for decoding to model.generate"
        )
    else:
        loaded = model
    remote = load_options.get("trust_remote_code", False)
    if tokenizer is None:
        tokenizer = load_tokenizer(loaded, trust_remote_code=remote)
    elif isinstance(tokenizer, str | PathLike):
        tokenizer = read_tokenizer(tokenizer, trust_remote_code=remote)
    generator = TextGenerator(loaded, tokenizer, max_new_tokens, sampling, stop, chat, system)
    if not isinstance(prompt, list | tuple) or (prompt and isinstance(prompt[0], Mapping)):
        return generator.generate(prompt, on_text)
    for each in prompt:
        generator.encode(each)  # a bad prompt should not cost the texts before it
    return [generator.generate(each, on_text) for each in prompt]


@dataclass
class TextGenerator:
    """A loaded model and the options of `generate`. With a `prefix`, texts share a KV cache."""

    model: Module
    tokenizer: Any
    max_new_tokens: int
    sampling: Sampling
    stop: str | Sequence[str] | None = None
    chat: bool = False
    system: str | None = None
    prefix: PrefixCache | None = None

    def generate(self, prompt: object, on_text: Callable[[str], None] | None = None) -> str:
        sampling = self.sampling
        is_random = not sampling.is_greedy and sampling.seed is None
        if is_random and QuantizationState.of(self.model).shards:
            raise QuantizationError("processes that share a model must sample alike; give a seed")
        ids = self.encode(prompt)
        count = min(self.max_new_tokens, self._room(len(ids)))
        decode = partial(self.tokenizer.decode, skip_special_tokens=True)
        continued = [] if self._is_chat(prompt) else ids
        stream = TextStream(decode, continued, self._stop_strings(), on_text)
        library = language_library(self.model)
        library.generate(self.model, ids, int(count), stream.add, sampling, self.prefix)
        text = stream.finish()
        if len(stream.tokens) == count < self.max_new_tokens:
            warn(f"the text ends after {count} new tokens, which fill the model's context")
        return text

    def encode(self, prompt: object) -> list[int]:
        is_chat = self._is_chat(prompt)
        text = self._render(prompt) if is_chat else str(prompt)
        try:
            text.encode()
        except UnicodeError as error:
            raise QuantizationError("the prompt is not UTF-8 text") from error
        ids = self.tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
        if not ids:
            raise QuantizationError("the prompt is empty")
        if len(ids) >= (limit := _context_length(self.model)):
            raise QuantizationError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {limit} with "
                "the new ones (max_position_embeddings); shorten it"
            )
        return ids

    def _is_chat(self, prompt: object) -> bool:
        return self.chat or self.system is not None or not isinstance(prompt, str)

    def _render(self, prompt: object) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (
            isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))
        ):
            raise QuantizationError(
                f"a prompt is a text, or a list of dicts with role and content, not {prompt!r:.80}"
            )
        if self.system is not None:
            if messages[0]["role"] == "system":
                raise QuantizationError("the messages have a system prompt; leave out system")
            messages = [{"role": "system", "content": self.system}, *messages]
        if not self.tokenizer.chat_template:
            raise QuantizationError(
                "this model has no chat template, so it only continues text: give `generate` a "
                "plain prompt, without chat or system"
            )
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program
            raise QuantizationError(f"the chat template refuses the messages: {error}") from error

    def _stop_strings(self) -> Sequence[str]:
        stop = self.stop
        if stop is None:
            config = getattr(self.model, "generation_config", None)
            stop = getattr(config, "stop_strings", None) or []
        strings: Sequence[Any] = stop if isinstance(stop, list | tuple) else [stop]
        if not all(each and isinstance(each, str) for each in strings):
            raise QuantizationError(f"stop strings are texts that are not empty, not {stop!r:.60}")
        return strings

    def _room(self, prompt_length: int) -> float:
        """How many new tokens fit in the context. A decoder after an encoder starts with one."""
        has_encoder = _setting(self.model, "is_encoder_decoder")
        return _context_length(self.model) - (1 if has_encoder else prompt_length)


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping):
        return False
    return "role" in message and ("content" in message or "tool_calls" in message)


def _setting(model: Module, name: str) -> Any:
    config = getattr(model, "config", None)
    return getattr(getattr(config, "text_config", None) or config, name, None)


def _context_length(model: Module) -> float:
    """A scaled rotary embedding may reach further than the config's count of positions."""
    positions = _setting(model, "max_position_embeddings") or 0
    if positions < 1:
        return math.inf
    rope = _setting(model, "rope_parameters") or {}
    original = rope.get("original_max_position_embeddings") or positions
    return max(positions, int(original * (rope.get("factor") or 1)))
