"""What a model's source folder adds to a save: its other files, and tensors that are not built."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qregistry.base.documents import utf8_folder
from qregistry.base.errors import QuantizationError, warn
from qregistry.checkpoint import Checkpoint, hub
from qregistry.checkpoint.weights import ADAPTER_FILES
from qregistry.config.resolution import resolve
from qregistry.loading import Plan
from qregistry.loading.state import QuantizationState
from qregistry.naming.names import canonical, fused_name, parts_of

from .contents import Contents
from .from_files import read_plan
from .replacement import MODEL_FILES


def origin(model: object) -> Path | None:
    """The folder of a model or a pipeline that its own library loaded."""
    config = getattr(model, "config", None)
    name = config.get("_name_or_path") if isinstance(config, Mapping) else None
    name = str(name or getattr(model, "name_or_path", None) or "")
    if name and Path(name).expanduser().is_dir():
        return Path(name).expanduser().resolve()
    with suppress(QuantizationError):
        revision = getattr(config, "_commit_hash", None)
        if hub.is_hub_id(name):
            return hub.download(name, False, revision=revision, local_files_only=True)
    return None


def companions(source: Path | None, output: Path, with_adapter: bool) -> dict[str, Path]:
    """The source's files that are not its weights, by the names that they get."""
    if source is None or not source.is_dir():
        return {}
    try:
        checkpoint = Checkpoint.of(source)
    except QuantizationError:  # the model came from a subfolder, and its tokenizer lies here
        checkpoint = Checkpoint({}, source)
    left_out = MODEL_FILES if with_adapter else (*MODEL_FILES, *ADAPTER_FILES)
    mended = utf8_folder(source)
    is_inside = source in output.parents
    names = [
        path.relative_to(source).as_posix()
        for path in checkpoint.other_files()
        if not (is_inside and output in path.parents)
    ]
    return {name: mended / name for name in names if name not in left_out}


def is_quantized(source: Path) -> bool:
    with suppress(QuantizationError):
        config = resolve(None, source)
        return bool(config and config.is_quantized)
    return False


def add_unbuilt(
    contents: Contents,
    record: QuantizationState,
    live: Iterable[str],
    is_loaded: Callable[[str], bool],
) -> None:
    """Add the source's tensors that the model has no place for, such as its drafting blocks.

    Args:
        record: How the model was loaded or quantized.
        live: The names of the model's tensors.
        is_loaded: Whether the model's library would load a stored tensor, under whatever name.
    """
    plan = _source_plan(contents, record)
    if plan is None:
        return
    weights = [f"{name}.weight" for name in (*contents.matrices, *contents.tied)]
    held = {_key(*name.rpartition(".")[::2]) for name in (*live, *contents.tensors, *weights)}

    def is_built(name: str, suffix: str) -> bool:
        if name in plan.entries and plan.entries[name].format:
            suffix = "weight"  # its codes and scales stand for that
        spellings = [name, fused_name(name), *parts_of(name)]
        return any(_key(each, suffix) in held for each in spellings) or is_loaded(
            f"{name}.{suffix}"
        )

    if not any(is_built(name, "weight") for name in plan.modules):
        return  # a wrapper has its own name for every tensor
    rest = copy.copy(plan)
    rest.modules = {}
    for name, module in plan.modules.items():
        if tensors := {s: header for s, header in module.tensors.items() if not is_built(name, s)}:
            rest.modules[name] = replace(module, tensors=tensors)
    rest.entries = {
        name: planned
        for name, planned in plan.entries.items()
        if name in rest.modules and not is_built(name, "weight")
    }
    unbuilt = read_plan(rest)
    contents.tensors = unbuilt.tensors | contents.tensors
    contents.matrices |= unbuilt.matrices


def _key(module: str, suffix: str) -> tuple[str, str]:
    """A layer's experts count as one, since each library stacks and names them in its own way."""
    parent, experts, _ = f".{module}.".partition(".experts.")
    return (canonical(parent[1:]), experts) if experts else (canonical(module), suffix)


def _source_plan(contents: Contents, record: QuantizationState) -> Plan | None:
    """None if there is no source, or if the model is no longer of its kind and depth."""
    folder = contents.folder
    if folder is None or (folder.is_dir() and not (folder / "config.json").exists()):
        return None
    try:
        checkpoint = Checkpoint.of(folder, variant=record.variant)
        for key in ("model_type", "num_hidden_layers"):
            if contents.setting(key) not in (None, checkpoint.setting(key)):
                return None
        stored = resolve(None, checkpoint)
        if (config := record.config) and config.is_quantized and type(config) is type(stored):
            stored = config  # it has the options that the files do not record
        return Plan(checkpoint, stored)
    except QuantizationError as error:
        warn(f"only the model itself is saved, as its source can no longer be read: {error}")
        return None
