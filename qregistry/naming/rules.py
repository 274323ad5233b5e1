"""The one matcher of layer names, for users' rules and producers' lists alike."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

import regex

from qregistry.base.errors import QuantizationError

from .names import WRAPPERS, canonical, parts_of, spellings

T = TypeVar("T")

MAX_PATTERN = 10_000  # characters
MAX_WILDCARDS = 5_000  # globs and regular expressions in one list
MAX_REPEAT = 1_000  # the product of a regular expression's counted repeats
MAX_SECONDS = 0.25  # for one regular expression on one name


class Rules(Generic[T]):
    """Patterns with values; the first that matches wins.

    A pattern matches any run of whole dotted components, so `mlp.gate` covers what lies below it
    but not `mlp.gate_proj`. `*` stands for any text. `re:` starts a regular expression, anchored at
    the start of the name.
    """

    def __init__(self, values: Mapping[str, T]) -> None:
        self.values = dict(values)
        self._rank = {pattern: rank for rank, pattern in enumerate(values)}
        self._plain: dict[str, str] = {}
        self._globs: list[tuple[str, str, str]] = []  # a part that must occur, the glob, pattern
        self._expressions: list[tuple[regex.Pattern[str], str]] = []
        for pattern in values:
            self._add(pattern)
        if len(self._globs) + len(self._expressions) > MAX_WILDCARDS:
            raise QuantizationError(f"more than the limit of {MAX_WILDCARDS} wildcard patterns")

    def match(self, name: str) -> str | None:
        """The pattern that decides a layer. A fused layer follows its parts, if they agree."""
        if not self.values:
            return None
        own = self._first(name)
        parts = {part: self._first(part, own) for part in parts_of(name)}
        if not parts:
            return own
        first, *others = ([] if p is None else [self.values[p]] for p in parts.values())
        if any(other != first for other in others):
            found = ", ".join(
                f"{part} by {pattern!r}" for part, pattern in parts.items() if pattern
            )
            raise QuantizationError(
                f"{name} fuses {', '.join(parts)}, but rules treat them differently ({found}); "
                "give all of them the same rule"
            )
        return next(iter(parts.values()))

    def get(self, name: str, default: T) -> T:
        pattern = self.match(name)
        return default if pattern is None else self.values[pattern]

    def names(self, pattern: str, name: str) -> bool:
        """Whether a pattern that matches a layer singles it out, rather than all beside it."""
        return pattern not in self._matches(name.rpartition(".")[0] + "._")

    def unused(self, names: Iterable[str]) -> list[str]:
        left = dict.fromkeys(self.values)
        for name in names:
            if not left:
                break
            for pattern in (p for each in (name, *parts_of(name)) for p in self._matches(each)):
                left.pop(pattern, None)
        return list(left)

    def _add(self, pattern: str) -> None:
        text = pattern.strip()
        if not text or len(text) > MAX_PATTERN:
            raise QuantizationError(f"a pattern has 1 to {MAX_PATTERN} characters: {text[:50]!r}")
        if text.startswith("re:"):
            self._expressions.append((_compile(text[3:]), pattern))
            return
        text = text.removesuffix(".weight")
        variants = [text]
        if text.partition(".")[0] in WRAPPERS and canonical(text)[:1].isalpha():
            variants.append(f"model.{canonical(text)}")
        for each in dict.fromkeys(variants):
            if regex.search(r"[*?\[]", each):
                self._globs.append((regex.split(r"[*?\[]", each)[0], f"*.{each}.*", pattern))
            else:
                self._plain.setdefault(each, pattern)

    def _first(self, name: str, fallback: str | None = None) -> str | None:
        """The earliest of the patterns that match, and `fallback`."""
        found = [*self._matches(name), fallback] if fallback else self._matches(name)
        return min(found, key=self._rank.__getitem__, default=None)

    def _matches(self, name: str) -> Iterator[str]:
        for spelling in spellings(name):
            parts = spelling.split(".") if self._plain else []
            for start in range(len(parts)):
                for stop in range(start + 1, len(parts) + 1):
                    if pattern := self._plain.get(".".join(parts[start:stop])):
                        yield pattern
            for literal, glob, pattern in self._globs:
                if literal in spelling and fnmatchcase(f".{spelling}.", glob):
                    yield pattern
        for expression, pattern in self._expressions:
            try:  # on the name as it is: a negative lookahead would always find another spelling
                if expression.match(name, timeout=MAX_SECONDS):
                    yield pattern
            except TimeoutError:
                raise QuantizationError(
                    f"the pattern {pattern!r} takes too long; simplify it"
                ) from None


def _compile(expression: str) -> regex.Pattern[str]:
    repeats = 1
    for count in regex.findall(r"\{(\d{1,9})", expression):  # compiling writes these out
        repeats *= max(int(count), 1)
    try:
        if repeats > MAX_REPEAT:
            raise ValueError(f"it repeats more than the limit of {MAX_REPEAT} times")
        return regex.compile(expression)
    except (regex.error, ValueError, RecursionError, OverflowError) as error:
        raise QuantizationError(f"bad regular expression {expression!r:.80}: {error}") from error
