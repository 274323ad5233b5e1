"""Which files of a folder are a checkpoint's to replace, and which are the user's.

Configs and weights are known by name. Companions, the files that came along from the source, are
known by the record that each save leaves, and else only by the names that model libraries use.
"""

import glob
import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError, abbreviate, warn
from qregistry.checkpoint.signatures import side_files
from qregistry.checkpoint.staging import Staging, files_in, in_the_way
from qregistry.checkpoint.weights import (
    ADAPTER_FILES,
    is_weight_file,
    shard_names,
    variants_in,
    weight_names,
)
from qregistry.loading.folds import FOLDS_FILE

RECORD = ".qregistry-files.json"
GENERATION = "generation_config.json"
RULES_FILE = "qregistry_rules.json"  # what a size target chose
MODEL_FILES = ("config.json", FOLDS_FILE, RULES_FILE)  # besides weights and formats' side files

_MODEL_KEYS = {"model_type", "architectures", "_class_name", "quantization_config"}
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.)")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "normalizer.json", "*.tiktoken"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", *_TEMPLATES),
)
_PROCESSOR = ("*processor_config.json",)
_LIBRARY_FILES = (
    *(*_TOKENIZER, *_PROCESSOR, GENERATION, "scheduler_config.json", "modules.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json", "[0-9]_Pooling/*.json"),
    *("[0-9]_Dense/config.json", "[0-9]_Dense/model.safetensors"),
)
_REMOTE_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")


def model_files(folder: Path, variant: str | None = None) -> set[str]:
    """The configs and weights of the checkpoint or pipeline in a folder; none if it holds none."""
    config = _document(folder / "config.json")
    standard = set(weight_names({}, variant))
    with suppress(QuantizationError):
        standard.update(weight_names(config, variant))
    names = {name for name in _found(folder, ["*"]) if _SHARD_NUMBER.sub("", name) in standard}
    for index in [name for name in names if name.endswith(".json")]:
        with suppress(QuantizationError):
            shards = filter(is_weight_file, shard_names(folder / index))
            names |= _found(folder, map(glob.escape, shards))
    if names or config.keys() & _MODEL_KEYS:
        names |= _found(folder, [*MODEL_FILES, *side_files()])
    if parts := _parts(folder):
        names.add("model_index.json")
    return names | {f"{part}/{name}" for part in parts for name in model_files(folder / part)}


def check_replaceable(folder: Path, keep_unrecorded: bool) -> None:
    """Refuse, before the work, a folder whose own files would pass for a part of the checkpoint."""
    if keep_unrecorded and _parts(folder):
        raise QuantizationError(f"{folder} holds a pipeline; name the folder of one of its parts")
    owned = model_files(folder)
    telling = ["config.json", "model_index.json"]
    if not (owned or keep_unrecorded):
        telling += ADAPTER_FILES
    if foreign := sorted(_found(folder, telling) - owned):
        raise in_the_way(folder / foreign[0])


def publish(
    staging: Staging, companions: Mapping[str, Path], keep_unrecorded: bool, variant: str | None
) -> list[str]:
    """Replace the folder's checkpoint by the staged files, and the companions that have a place.

    With `keep_unrecorded`, only companions that an earlier save brought are replaced. Returns the
    names of the files that arrived.
    """
    folder = staging.folder
    _check_other_variants(folder, staging.new, variant)
    staged = set(files_in(staging.new))
    companions = {name: path for name, path in companions.items() if name not in staged}
    hashes = {name: _sha256(path) for name, path in companions.items()}
    stale = model_files(folder, variant)
    has_checkpoint = bool(stale)
    stale |= _companions_in(folder, by_name=has_checkpoint and not keep_unrecorded)
    stale |= _found(folder, [RECORD]) | (_found(folder, [GENERATION, *ADAPTER_FILES]) & staged)
    if has_checkpoint and not keep_unrecorded:
        stale |= _found(folder, _REMOTE_CODE) & companions.keys()
    for group in (_TOKENIZER, _PROCESSOR):  # the files of one never come from two models
        present = _found(folder, group)
        if present and _stays(folder, group, hashes, has_checkpoint, keep_unrecorded):
            stale -= present
            companions = {n: path for n, path in companions.items() if not _matches(n, group)}
    taken = [name for name in companions if name not in stale and (folder / name).exists()]
    differing = [name for name in taken if _sha256(folder / name) != hashes[name]]
    if differing and not keep_unrecorded:
        warn(f"{folder} keeps its own {abbreviate(differing)}, so the source's did not come along")
    for name in companions.keys() - taken:
        (staging.new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(companions[name], staging.new / name)
    record = {name: digest for name, digest in sorted(hashes.items()) if name not in taken}
    arriving = files_in(staging.new)
    (staging.new / RECORD).write_text(json.dumps(record, indent=2) + "\n")
    staging.publish(stale, _order)
    return arriving


def _check_other_variants(folder: Path, new: Path, variant: str | None) -> None:
    """Variants share the files that say how to read them, so those must stay true for all."""
    others = variants_in(folder) - {variant}
    before = _description(folder)
    # Float variants describe themselves, and an overwrite of the plain files was asked for.
    if others and (variant or before) and before != _description(new):
        names = sorted(each or "plain" for each in others)
        raise QuantizationError(
            f"{folder} holds weights ({abbreviate(names)}) that are not quantized as this model "
            "is, and variants share one config.json; save it to a folder of its own"
        )


def _description(folder: Path) -> dict[str, object]:
    """What a folder's files say of how its weights are quantized; nothing for float ones."""
    files = _found(folder, [FOLDS_FILE, *side_files()])
    description: dict[str, object] = {name: _sha256(folder / name) for name in files}
    if block := _document(folder / "config.json").get("quantization_config"):
        description["config.json"] = block
    return description


def _stays(
    folder: Path,
    group: tuple[str, ...],
    hashes: Mapping[str, str],
    has_checkpoint: bool,
    keep_unrecorded: bool,
) -> bool:
    """Whether the user saved this tokenizer or processor there, and not for another model."""
    own = _found(folder, group) - _recorded(folder)
    brought = {name: digest for name, digest in hashes.items() if _matches(name, group)}
    if keep_unrecorded or not has_checkpoint:
        return bool(own) or not brought
    if not (folder / RECORD).exists() or all(_matches(name, _TEMPLATES) for name in own):
        return False
    before = {name: d for name, d in _document(folder / RECORD).items() if _matches(name, group)}
    return not brought or brought == before


def _companions_in(folder: Path, by_name: bool) -> set[str]:
    names = _recorded(folder)
    if by_name:
        names |= _found(folder, (*_LIBRARY_FILES, *ADAPTER_FILES, RECORD))
        for part in _parts(folder):
            names |= {f"{part}/{name}" for name in _companions_in(folder / part, by_name)}
    return names


def _recorded(folder: Path) -> set[str]:
    """The companions that the last save brought, and that nobody has written since."""
    record = _document(folder / RECORD)
    return {
        name
        for name, digest in record.items()
        if (path := folder / name).is_file()
        and path.resolve().is_relative_to(folder)
        and path.stat().st_mtime_ns <= (folder / RECORD).stat().st_mtime_ns
        and _sha256(path) == digest
    }


def _parts(folder: Path) -> list[str]:
    """The subfolders of a pipeline."""
    index = _document(folder / "model_index.json")
    names = filter(str.isidentifier, index if "_class_name" in index else ())
    return [name for name in names if (folder / name).is_dir()]


def _order(name: str) -> tuple[bool, bool, bool, str]:
    """Readers start from a pipeline's index, a config or the weights, so those come last."""
    leaf = Path(name).name
    return leaf == "model_index.json", leaf == "config.json", is_weight_file(leaf), name


def _found(folder: Path, patterns: Iterable[str]) -> set[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix() for path in paths if not path.is_dir()}


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(Path("/", name).match(f"/{pattern}") for pattern in patterns)


def _document(path: Path) -> dict[str, Any]:
    with suppress(QuantizationError):
        return read_document(path)
    return {}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
