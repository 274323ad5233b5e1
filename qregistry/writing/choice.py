"""The choice of a format for a model."""

from contextlib import suppress

from qregistry.base.errors import QuantizationError, unknown_choice, warn
from qregistry.base.registry import fold
from qregistry.formats.checkpoint_format import FORMATS, CheckpointFormat, get_format

from .contents import Contents
from .draft import Draft, draft, draft_float
from .readers import READERS

NATIVE = "qregistry"
FLOAT = "float"
_GENERAL = ("compressed-tensors", "modelopt", "mxfp4")  # tried after a model's own format


def format_named(name: str) -> str:
    """The usual spelling of a format that can be written."""
    if isinstance(name, str) and fold(name) == FLOAT:
        return FLOAT
    if name not in FORMATS:
        raise unknown_choice("format", name, [*FORMATS.names(), FLOAT])
    format = get_format(name)
    if not format.defines("block"):
        raise QuantizationError(f"the format {format.name} is read-only; name another, or none")
    return format.name


def choose(contents: Contents, format: str | None, dtype: str | None = None) -> Draft:
    """In this format, or by default in the one that serving engines read. `dtype` is for float."""
    format = format and format_named(format)
    is_float = not (contents.matrices or contents.cache)
    if format == FLOAT or (is_float and not format):
        return draft_float(contents, dtype)
    if is_float:
        raise QuantizationError(f"nothing is quantized, so there is nothing to store as {format}")
    found = draft_or_raise(contents, format) if format else _by_default(contents)
    for caveat in get_format(found.format).caveats(contents.schemes()):
        warn(caveat)
    return found


def draft_or_raise(contents: Contents, name: str) -> Draft:
    try:
        return draft(contents, get_format(name))
    except QuantizationError as error:
        able = ", ".join([*_able(contents, name), FLOAT])
        raise QuantizationError(
            f"the format {name} cannot hold this model: {error}. These can: {able}."
        ) from None


def _writable() -> dict[str, type[CheckpointFormat]]:
    classes = [cls for cls in FORMATS.values() if issubclass(cls, CheckpointFormat)]
    return {str(FORMATS.name_of(cls)): cls for cls in classes if cls.defines("block")}


def _able(contents: Contents, *tried: str) -> list[str]:
    """The other formats that hold the model, the general ones first."""
    names = []
    for name in _writable().keys() - tried:
        with suppress(Exception):  # a plugin's fault must not hide the advice
            names.append(draft(contents, get_format(name)).format)
    return sorted(names, key=lambda name: (name not in _GENERAL, name))


def candidates(contents: Contents) -> list[str]:
    """The formats that are tried by default, in order, before qregistry's own."""
    own = [n for n, cls in _writable().items() if contents.preferred in (n, *cls.default_for)]
    return [name for name in dict.fromkeys((*own, *_GENERAL)) if name != NATIVE]


def _by_default(contents: Contents) -> Draft:
    """The first format that holds the model and has a reader, or else the first that holds it."""
    if shared := contents.shared_tables():
        message = (
            f"this is saved in the format qregistry, which only qregistry reads. No other stores "
            f"{shared[0]} once for the layers that share it."
        )
        if able := _able(contents, NATIVE):
            message += f" You may ask for {' or '.join(able)}, with a float copy of the table."
        warn(message)
        return draft_or_raise(contents, NATIVE)
    reasons, unread = {}, []
    for name in candidates(contents):
        try:
            found = draft(contents, get_format(name))
        except QuantizationError as error:
            reasons[name] = error
            continue
        is_plugin = not any(name in reader.formats for reader in READERS)
        loads = [verdict.loads for verdict in found.verdicts.values()]
        if is_plugin or not loads or any(loads):
            return found
        unread.append(found)
    if unread:
        return unread[0]
    found = draft_or_raise(contents, NATIVE)
    first = next(iter(reasons))
    message = (
        f"this is saved in the format qregistry, which only qregistry reads. {first} cannot hold "
        f"it: {reasons[first]}."
    )
    if able := _able(contents, *reasons, NATIVE):
        message += f" You may ask for {' or '.join(able)}."
    warn(message)
    return found
