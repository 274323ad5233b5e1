"""The one error and the one warning that qregistry raises."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class QuantizationError(ValueError):
    """Bad input. The message names the file, key or layer, and the way out."""


class QuantizationWarning(UserWarning):
    """Something that was asked for does not happen."""


def warn(message: str) -> None:
    warnings.warn(message, QuantizationWarning, stacklevel=3)


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Put the name of a file or layer in front of any error raised inside."""
    try:
        yield
    except QuantizationError as error:
        raise QuantizationError(f"{subject}: {error}") from error.__cause__


def unknown_choice(what: str, word: object, choices: Iterable[str]) -> QuantizationError:
    """The error for a word that is not among the choices, with the nearest spelling."""
    choices = list(choices)
    near = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return QuantizationError(f"unknown {what} {word!r:.100}.{hint} Choices: {', '.join(choices)}.")


def abbreviate(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, for a message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise QuantizationError(
            f"{error.name} is not installed. From qregistry's folder, run: pip install '.[{extra}]'"
        ) from error
