"""Turning tokens into text as they arrive."""

import re
from collections.abc import Callable, Sequence


class TextStream:
    """Shows each piece of a text once it is known to come before any stop string.

    A token's text depends on the one before it, above all for its leading space. So the tokens
    that last gave some text are decoded again with the new ones, and all before them are dropped.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: list[int],
        stop: Sequence[str],
        on_text: Callable[[str], None] | None,
    ) -> None:
        self.decode = decode
        self.prompt = prompt
        self.stop = stop
        self.on_text = on_text
        self.tokens: list[int] = []
        self.context = prompt
        self.waiting: list[int] = []
        self.held = ""  # it may be the beginning of a stop string
        self.shown = ""
        self.stopped = False

    def add(self, token: int) -> bool:
        """Whether the text has reached a stop string."""
        self.tokens.append(token)
        self.waiting.append(token)
        text = self._continuation(self.context, self.waiting)
        if text.endswith("\ufffd"):  # a character spans several tokens
            return False
        if text:
            self.context = self.waiting
            self.waiting = []
        self._show(text, is_last=False)
        return self.stopped

    def finish(self) -> str:
        """Show what was held back, and return the whole text."""
        self._show(self._continuation(self.context, self.waiting), is_last=True)
        return self.shown if self.stopped else self._continuation(self.prompt, self.tokens)

    def _show(self, new: str, is_last: bool) -> None:
        text = self.held + new
        ends = [text.index(stop) for stop in self.stop if stop in text]
        if ends:
            self.stopped = True
        elif not is_last:
            ends = [i for i in range(len(text)) for stop in self.stop if stop.startswith(text[i:])]
        end = min(ends, default=len(text))
        self.held = "" if self.stopped else text[end:]
        self.shown += text[:end]
        if self.on_text:
            self.on_text(text[:end])

    def _continuation(self, context: list[int], tokens: list[int]) -> str:
        before, after = self.decode(context), self.decode([*context, *tokens])
        if after.startswith(before):
            return after[len(before) :]
        visible = len("".join(before.split()))  # the tokenizer has since tidied its spaces
        return re.sub(rf"^(\s*\S){{0,{visible}}}", "", after)
