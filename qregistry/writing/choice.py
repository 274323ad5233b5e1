"""The formats by name, and the choice among them."""

from qregistry.base.errors import QuantizationError, unknown_choice, warn
from qregistry.base.registry import fold
from qregistry.formats.compressed_tensors import CompressedTensorsTarget
from qregistry.formats.fastdeploy import FastDeployTarget
from qregistry.formats.fp8 import FP8Target
from qregistry.formats.gptq import AWQTarget, GPTQTarget
from qregistry.formats.modelopt import ModelOptTarget
from qregistry.formats.mxfp4 import MXFP4Target
from qregistry.formats.native import NativeTarget
from qregistry.formats.target import CheckpointFormat

from .contents import Contents
from .draft import Draft, draft, draft_float

TARGETS: dict[str, CheckpointFormat] = {
    target.name: target
    for target in (
        CompressedTensorsTarget(),
        ModelOptTarget(),
        FP8Target(),
        MXFP4Target(),
        GPTQTarget(),
        AWQTarget(),
        FastDeployTarget(),
        NativeTarget(),
    )
}
NATIVE, FLOAT = NativeTarget.name, "float"
_GENERAL = ("compressed-tensors", "modelopt", "mxfp4")  # tried after a model's own format


def format_named(name: str) -> str:
    names = {fold(each): each for each in (*TARGETS, FLOAT)}
    if not isinstance(name, str) or fold(name) not in names:
        raise unknown_choice("format", name, names.values())
    return names[fold(name)]


def choose(contents: Contents, format: str | None, dtype: str | None = None) -> Draft:
    """In this format, or by default in the one that serving engines read. `dtype` is for float."""
    format, is_float = format and format_named(format), not (contents.matrices or contents.cache)
    unstacks = contents.stacked and not contents.is_gpt_oss()
    if format == FLOAT and unstacks:
        raise QuantizationError(
            "the format float would hold these experts one by one, and the model class loads them "
            "only stacked; keep them quantized"
        )
    if format == FLOAT or (is_float and not format):
        return draft_float(contents, dtype)
    if is_float:
        raise QuantizationError(f"nothing is quantized, so there is nothing to store as {format}")
    found = draft_or_raise(contents, format) if format else _by_default(contents)
    schemes = {matrix.layer: matrix.scheme for matrix in contents.matrices.values()}
    for caveat in TARGETS[found.format].caveats(schemes):
        warn(caveat)
    if unstacks and found.format != NATIVE:
        warn("the experts were stacked and are written one by one, which transformers may not load")
    return found


def draft_or_raise(contents: Contents, name: str) -> Draft:
    try:
        return draft(contents, TARGETS[name])
    except QuantizationError as error:
        able = ", ".join([*_able(contents, name), FLOAT])
        raise QuantizationError(
            f"the format {name} cannot hold this model: {error}. These can: {able}."
        ) from None


def _able(contents: Contents, *known: str) -> list[str]:
    """The formats, other than the known ones, that hold the model."""

    def holds(target: CheckpointFormat) -> bool:
        try:
            return bool(draft(contents, target))
        except QuantizationError:
            return False

    return [name for name, target in TARGETS.items() if name not in known and holds(target)]


def _by_default(contents: Contents) -> Draft:
    own = [name for name, t in TARGETS.items() if contents.preferred in (name, *t.methods)]
    reasons = {}
    for name in dict.fromkeys(name for name in (*own, *_GENERAL) if name != NATIVE):
        try:
            return draft(contents, TARGETS[name])
        except QuantizationError as error:
            reasons[name] = error
    found, first = draft_or_raise(contents, NATIVE), next(iter(reasons))
    able = " or ".join(_able(contents, *reasons, NATIVE))
    warn(
        f"this is saved in the format qregistry, which only qregistry reads. {first} cannot hold "
        f"it: {reasons[first]}." + f" You may ask for {able}." * bool(able)
    )
    return found
