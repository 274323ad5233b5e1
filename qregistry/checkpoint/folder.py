"""A checkpoint: config.json, its side files, and the headers of its tensors."""

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ..documents import read_document
from ..errors import QuantizationError, about, some
from ..options import tidy
from . import hub
from .headers import Header, read_safetensors
from .pdparams import read_pdparams

MAX_TENSORS = 2_000_000
MAX_NAME = 512

# Where a model's tensors are, in order of preference. Each may be sharded behind an index.
WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "model_state.pdparams",
)
# Files that stand in for a missing block, and the method that each implies.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# Tensors that only a quantized layer has.
MARKERS = (".quant_weight", ".weight_scale", ".weight_scale_inv", ".qweight", "_proj_blocks")


class Block(NamedTuple):
    block: Mapping[str, Any]
    origin: str
    nested: bool = False


class Checkpoint:
    """Built by `of`. Tensor headers are read on first use, and data only through them."""

    def __init__(
        self,
        config: Mapping[str, Any],
        folder: Path | None = None,
        remote: tuple[str, dict[str, Any]] | None = None,
    ) -> None:
        self.config, self.folder, self.remote = config, folder, remote

    @classmethod
    def of(cls, model: Any, weights: bool = False, **hub_options: Any) -> "Checkpoint":
        """From a folder, a hub id, config.json as a dict, or None.

        With `weights`, a hub model's tensors are downloaded too.
        """
        if isinstance(model, Checkpoint):
            return model
        if model is None or isinstance(model, Mapping):
            return cls(model or {})
        if not isinstance(model, str | PathLike):
            raise QuantizationError(f"a model is a folder, a hub id or a dict, not {model!r:.60}")
        folder, remote = Path(model).expanduser(), None
        if folder.is_file():
            raise QuantizationError(f"{folder} is a file; pass the folder that holds the model")
        if folder.is_dir():
            folder /= hub_options.get("subfolder") or ""
        elif not isinstance(model, str) or not hub.is_hub_id(model):
            raise QuantizationError(f"the folder {folder} does not exist")
        else:
            folder = hub.download(model, weights, **hub_options)
            remote = None if weights else (model, hub_options)
        config = folder / "config.json"
        checkpoint = cls(read_document(config) if config.exists() else {}, folder, remote)
        known = config.exists() or checkpoint.is_pipeline
        if not (known or checkpoint.tensors or checkpoint.quantization_block()):
            raise QuantizationError(f"{folder} has no config.json and no weights; is it the model?")
        return checkpoint

    @property
    def is_pipeline(self) -> bool:
        return bool(self.folder and (self.folder / "model_index.json").exists())

    @property
    def is_diffusers(self) -> bool:
        return self.is_pipeline or "_diffusers_version" in self.config

    @property
    def dtype(self) -> str:
        """The model's float type; bfloat16 unless config.json names another."""
        said = self.setting("dtype") or self.setting("torch_dtype")
        return said if said in ("float32", "float16") else "bfloat16"

    def setting(self, key: str) -> Any:
        """A value of config.json, or of its `text_config`."""
        value = self.config.get(key)
        return self._text_config.get(key) if value is None else value

    def is_ernie(self) -> bool:
        names = self.config.get("architectures")
        return isinstance(names, list) and any(str(name).startswith("Ernie4") for name in names)

    def quantization_block(self) -> Block | None:
        origin = str(self.folder / "config.json") if self.folder else "config.json"
        for holder, key in (
            (self.config, "quantization_config"),
            (self._text_config, "quantization_config"),
            (self.config, "compression_config"),
        ):
            block = tidy(holder).get(key)
            if block and not isinstance(block, Mapping):
                raise QuantizationError(f"{origin}: {key} must be a JSON object")
            if block:
                outside = {k: v for k in ("expert_dtype",) if (v := self.config.get(k))}
                return Block({**outside, **block}, origin, holder is not self.config)
        for name, method in SIDE_FILES.items():
            if self.folder and (path := self.folder / name).exists():
                return Block({"quant_method": method} | read_document(path), str(path))
        return None

    def is_quantized(self, block: Mapping[str, Any] | None) -> bool:
        """For a FastDeploy block or none: the headers decide, or without them its own flags."""
        if self.tensors and (block is not None or not self.remote):
            return any(name.endswith(MARKERS) for name in self.tensors)
        if self.config.get("is_quantized") is True or block is None:
            return self.config.get("is_quantized") is True
        block = tidy(block)
        if "is_quantized" in block:
            return block["is_quantized"] is True
        return not block.keys() & {"is_moe_quantized", "kv_cache_quant_type"}

    @cached_property
    def tensors(self) -> dict[str, Header]:
        """Every tensor's header; empty if there are no weights in a form with headers."""
        try:
            tensors = self._local_tensors(self.folder) if self.folder else {}
        except QuantizationError:
            if not self.remote:  # a cached hub model may just be incomplete
                raise
            tensors = {}
        if self.remote and not tensors:
            tensors = hub.remote_headers(self.remote[0], **self.remote[1])
        if len(tensors) > MAX_TENSORS or any(len(name) > MAX_NAME for name in tensors):
            raise QuantizationError(
                f"{self.folder} is past the limit of {MAX_TENSORS:,} tensors with names of up to "
                f"{MAX_NAME} characters"
            )
        return tensors

    @property
    def _text_config(self) -> Mapping[str, Any]:
        nested = self.config.get("text_config")
        return nested if isinstance(nested, Mapping) else {}

    @staticmethod
    def _local_tensors(folder: Path) -> dict[str, Header]:
        for name in WEIGHT_FILES:
            if (folder / name).exists():
                return _read_file(folder / name)
            if (folder / f"{name}.index.json").exists():
                return _read_shards(folder / f"{name}.index.json")
        if shards := sorted(folder.glob("*-of-*.safetensors")):
            raise QuantizationError(f"{shards[0]} is a shard, but its index.json is missing")
        others = [*folder.glob("*.safetensors"), *folder.glob("*.pdparams")]
        others = [path for path in others if "model" in path.stem and "adapter" not in path.stem]
        return _read_file(others[0]) if len(others) == 1 else {}


def _read_file(path: Path) -> dict[str, Header]:
    with about(path):
        try:
            return (read_pdparams if path.suffix == ".pdparams" else read_safetensors)(path)
        except OSError as error:
            raise QuantizationError(f"cannot be read: {error.strerror}") from error


def _read_shards(index: Path) -> dict[str, Header]:
    places = read_document(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(v, str) for v in places.values()):
        raise QuantizationError(f"{index}: weight_map must map tensor names to file names")
    shards = dict.fromkeys(places.values())
    if outside := [name for name in shards if Path(name).anchor or ".." in Path(name).parts]:
        raise QuantizationError(f"{index} points outside its folder, at {some(outside)}")
    if missing := [name for name in shards if not (index.parent / name).is_file()]:
        if len(missing) == len(shards):
            return {}  # only the config files were downloaded
        raise QuantizationError(
            f"{index.parent} lacks the shard {some(missing)}; download it again"
        )
    found = {name: _read_file(index.parent / name) for name in shards}
    if absent := [name for name, shard in places.items() if name not in found[shard]]:
        raise QuantizationError(f"{index} lists {some(absent)}, which its shards do not hold")
    unlisted = {name: header for shard in found.values() for name, header in shard.items()}
    return unlisted | {name: found[shard][name] for name, shard in places.items()}
