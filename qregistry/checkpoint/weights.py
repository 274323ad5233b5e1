"""Which files of a folder are the model's weights, as transformers and diffusers choose them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError, abbreviate, error_context

from .headers import Header, read_safetensors
from .pdparams import read_pdparams
from .pytorch_bin import read_pytorch_bin

# transformers raises, quoting the text, where config.json's `transformers_weights` is no file name.
GUARD = "transformers alone would misread these weights"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")

# In each library's order of preference.
_TRANSFORMERS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
_PADDLE = ("model_state.pdparams", "model_state.pdparams.index.json")
_READERS = {".pdparams": read_pdparams, ".bin": read_pytorch_bin}

_WEIGHT_FILE = re.compile(
    r"(?!adapter_)(.*model|consolidated|optimizer|.*-of-\d).*"
    r"\.(safetensors|bin|pdparams|pdopt|pth?|ckpt|h5|msgpack|ot)(\.[\w.]*json)?"
    r"|.*\.(gguf|onnx|onnx[._]data|tflite)"
)
_VARIANT = re.compile(r"\w+\.(?:\w+\.index\.(.+)\.json|(.+)\.\w+)")
_CLASS_KEYS = ("model_type", "_class_name")
_COPY_FOLDER = re.compile(r"original|onnx|openvino|coreml|metal|(checkpoint-|global_step)\d+")


def is_weight_file(name: str) -> bool:
    """Whether a file holds or indexes a whole model's weights, be they in use or another copy.

    Adapters and small extra heads, such as `sparse_linear.pt`, do not count.
    """
    return bool(_WEIGHT_FILE.fullmatch(name))


def is_guarded(config: Mapping[str, object]) -> bool:
    return str(config.get("transformers_weights")).startswith(GUARD)


def _named_file(config: Mapping[str, object]) -> object:
    return None if is_guarded(config) else config.get("transformers_weights")


def weight_names(
    config: Mapping[str, object], variant: str | None = None, use_safetensors: bool | None = None
) -> list[str]:
    """The names that the weights' file or index may have, in order of preference."""
    if named := _named_file(config):
        _check_inside("config.json's transformers_weights", [str(named)])
        return [str(named)]
    names = [*_TRANSFORMERS, *_DIFFUSERS, *_PADDLE]
    if "_diffusers_version" in config:
        names = [*_DIFFUSERS, *_TRANSFORMERS, *_PADDLE]
    if use_safetensors is not None:
        names = [name for name in names if (".safetensors" in name) == use_safetensors]
    return [with_variant(name, variant) for name in names]


def with_variant(name: str, variant: str | None) -> str:
    return f".{variant}.".join(name.rsplit(".", 1)) if variant else name


def variants_in(folder: Path) -> set[str | None]:
    """The variants whose weights lie in a folder. None stands for the plain files."""
    names = {path.name for path in folder.glob("*") if "-of-" not in path.name}
    matches = filter(None, map(_VARIANT.fullmatch, names))
    candidates = {None, *(match[1] or match[2] for match in matches)}
    return {each for each in candidates if names & {*weight_names({}, each)}}


def find_weights(
    folder: Path,
    config: Mapping[str, object],
    variant: str | None = None,
    use_safetensors: bool | None = None,
) -> Path | None:
    """The file that holds the weights, or the index of their shards."""
    for name in weight_names(config, variant, use_safetensors):
        if (folder / name).exists():
            return folder / name
    if variant or use_safetensors is not None or _named_file(config):
        return None
    # A file of another name counts if it is the only one: a lone variant, or AutoGPTQ's.
    others = [*folder.glob("*.safetensors*"), *folder.glob("*.pdparams")]
    others = sorted(path for path in others if "model" in path.stem and is_weight_file(path.name))
    indexes = [path for path in others if path.suffix == ".json"]
    if not indexes and (shards := [path for path in others if "-of-" in path.name]):
        raise QuantizationError(f"{shards[0]} is a shard, but its index.json is missing")
    candidates = indexes or others
    return candidates[0] if len(candidates) == 1 else None


def shard_names(index: Path) -> list[str]:
    return list(dict.fromkeys(_weight_map(index).values()))


def read_headers(weights: Path) -> dict[str, Header]:
    """The tensors in a file, or in the shards of an index."""
    return _read_shards(weights) if weights.suffix == ".json" else _read_file(weights)


def other_files(folder: Path, config: Mapping[str, object]) -> Iterator[Path]:
    """All files but the model's weights and their copies, hidden files and caches."""
    for path in sorted(folder.iterdir()):
        if _is_hidden(path.relative_to(folder)):
            continue
        if path.is_file() and not is_weight_file(path.name):
            yield path
        elif path.is_dir() and not _holds_a_copy(path, config):
            inside = sorted(file for file in path.rglob("*") if file.is_file())
            yield from (file for file in inside if not _is_hidden(file.relative_to(folder)))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.parts)


def _holds_a_copy(folder: Path, config: Mapping[str, object]) -> bool:
    """An export, a training checkpoint or a quantized copy, unlike a part such as `2_Dense`."""
    if _COPY_FOLDER.fullmatch(folder.name):
        return True
    try:
        theirs = read_document(folder / "config.json")
    except QuantizationError:
        return False
    return any(key in config and theirs.get(key) == config[key] for key in _CLASS_KEYS)


def _read_file(path: Path) -> dict[str, Header]:
    with error_context(path):
        try:
            return _READERS.get(path.suffix, read_safetensors)(path)
        except OSError as error:
            raise QuantizationError(f"cannot be read: {error.strerror}") from error


def _check_inside(origin: object, names: list[str]) -> None:
    if outside := [name for name in names if Path(name).anchor or ".." in Path(name).parts]:
        raise QuantizationError(f"{origin} points outside its folder, at {abbreviate(outside)}")


def _weight_map(index: Path) -> dict[str, str]:
    places = read_document(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise QuantizationError(f"{index}: weight_map must map tensor names to file names")
    _check_inside(index, list(dict.fromkeys(places.values())))
    return places


def _read_shards(index: Path) -> dict[str, Header]:
    places = _weight_map(index)
    shards = dict.fromkeys(places.values())
    if missing := [name for name in shards if not (index.parent / name).is_file()]:
        if len(missing) == len(shards):
            return {}  # only the config files were downloaded
        raise QuantizationError(
            f"{index.parent} lacks the shard {abbreviate(missing)}; download it again"
        )
    found = {name: _read_file(index.parent / name) for name in shards}
    if absent := [name for name, shard in places.items() if name not in found[shard]]:
        raise QuantizationError(f"{index} lists {abbreviate(absent)}, which its shards do not hold")
    unlisted = {name: header for shard in found.values() for name, header in shard.items()}
    return unlisted | {name: found[shard][name] for name, shard in places.items()}
