"""The registry of formats, and the little that reading a folder has to know of each."""

from pathlib import Path

from qregistry.base.registry import Registry


class Signature:
    """How a format shows in a checkpoint's files. Formats subclass `CheckpointFormat`.

    Attributes:
        markers: Suffixes of tensors that only a layer with a quantized weight has.
        other_suffixes: Those that belong to such a layer, but prove nothing of the weights.
        side_files: JSON files that hold its block where config.json has none.
    """

    markers: tuple[str, ...] = ()
    other_suffixes: tuple[str, ...] = ()
    side_files: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        """Every checkpoint is read with these, so a mistake has to stop its plugin's import."""
        for names in (cls.markers, cls.other_suffixes, cls.side_files):
            if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
                raise TypeError(f"{cls.__name__}: a tuple of names is expected, not {names!r}")
        if {"weight", "bias"} & {*cls.markers, *cls.other_suffixes}:
            raise TypeError(f"{cls.__name__}: float layers have a weight and a bias too")
        for name in cls.side_files:
            if name == "config.json" or name != f"{Path(name).stem}.json":
                raise TypeError(f"{cls.__name__}: {name} is no JSON file beside config.json")


FORMATS: Registry[type[Signature]] = Registry("format", "qregistry.formats", Signature)


def markers() -> set[str]:
    return {suffix for format in FORMATS.values() for suffix in format.markers}


def quantized_suffixes() -> set[str]:
    """All that belong to a quantized layer, in any format."""
    return {suffix for each in FORMATS.values() for suffix in each.markers + each.other_suffixes}


def side_files() -> dict[str, str]:
    """Each with its format's name. Of two in a folder, the earlier counts, so AWQ's comes last."""
    formats = {FORMATS.name_of(format) or "": format for format in FORMATS.values()}
    names = sorted(formats, reverse=True)
    return {file: name for name in names for file in formats[name].side_files}
