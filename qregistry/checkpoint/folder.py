"""A checkpoint: config.json, its side files, and the headers of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError, abbreviate, error_context
from qregistry.base.options import tidy

from . import adapters, hub
from .headers import Header
from .signatures import markers, side_files
from .staging import recover
from .weights import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    find_weights,
    other_files,
    read_headers,
    shard_names,
    weight_names,
)

MAX_TENSORS = 2_000_000
MAX_NAME = 512

# Options of `from_pretrained` that bear on which files are read.
FILE_OPTIONS = ("variant", "use_safetensors", "trust_remote_code")

# How the keys of config.json that hold numbers end.
_NUMBER_KEYS = ("_size", "_dim", "_heads", "_layers", "_experts", "_embeddings", "_eps", "_theta")
_NUMBER = re.compile(r"-?[\d.]+(e[-+]?\d+)?")


class StoredBlock(NamedTuple):
    block: Mapping[str, Any]
    origin: str
    nested: bool = False


@dataclass(eq=False, repr=False)
class Checkpoint:
    """Built by `of`. Tensor headers are read on first use, and data only through them."""

    config: Mapping[str, Any]
    folder: Path | None = None
    remote: tuple[str, dict[str, Any]] | None = None  # a hub id and options, if not downloaded
    variant: str | None = None
    use_safetensors: bool | None = None

    @classmethod
    def of(cls, model: object, weights: bool = False, **options: Any) -> "Checkpoint":
        """From a folder, a hub id, config.json as a dict, or None.

        With `weights`, a hub model's tensors are downloaded too. `options` are those in
        `HUB_OPTIONS` and `FILE_OPTIONS`. An adapter's folder gives its base model, with the
        adapter beside the weights.
        """
        if isinstance(model, Checkpoint):
            return model
        if model is None or isinstance(model, Mapping):
            return cls(model or {})
        if not isinstance(model, str | PathLike):
            raise QuantizationError(f"a model is a folder, a hub id or a dict, not {model!r:.60}")
        folder = Path(model).expanduser()
        remote = None
        if folder.is_file():
            raise QuantizationError(f"{folder} is a file; pass the folder that holds the model")
        if folder.is_dir():
            folder = (folder / (options.get("subfolder") or "")).resolve()
            recover(folder)
        elif not isinstance(model, str) or not hub.is_hub_id(model):
            raise QuantizationError(f"the folder {folder} does not exist")
        else:
            folder = hub.download(model, weights, **options)
            remote = None if weights else (model, options)
        if adapters.is_adapter_folder(folder):
            return cls._with_adapter(folder, weights, options)
        config = folder / "config.json"
        settings = read_document(config) if config.exists() else {}
        variant, use_safetensors = options.get("variant"), options.get("use_safetensors")
        checkpoint = cls(settings, folder, remote, variant, use_safetensors)
        checkpoint._refuse_quoted_numbers()
        if (generation := folder / "generation_config.json").exists():
            read_document(generation)  # model libraries pass over a damaged one in silence
        known = config.exists() or checkpoint.is_pipeline
        if not (known or checkpoint.tensors or checkpoint.quantization_block()):
            raise QuantizationError(f"{folder} has no config.json and no weights; is it the model?")
        return checkpoint

    @classmethod
    def _with_adapter(cls, adapter: Path, weights: bool, options: dict[str, Any]) -> "Checkpoint":
        name = adapters.base_model_of(adapter)
        shared = {key: options[key] for key in options.keys() - {"revision", "subfolder"}}
        with error_context(f"the base model of {adapter}"):
            base = cls.of(name, weights, **shared)
        assert base.folder is not None
        view = adapters.overlay(adapter, base.folder)
        return cls(base.config, view, base.remote, base.variant, base.use_safetensors)

    def _refuse_quoted_numbers(self) -> None:
        for key, value in (*self.config.items(), *self._text_config.items()):
            if key.endswith(_NUMBER_KEYS) and isinstance(value, str) and _NUMBER.fullmatch(value):
                raise QuantizationError(
                    f'{self.folder}/config.json: {key} is the text "{value}"; remove the quotes'
                )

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

    def quantization_block(self) -> StoredBlock | None:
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
                return StoredBlock({**outside, **block}, origin, holder is not self.config)
        return self.side_block()

    def side_block(self) -> StoredBlock | None:
        """The block in a side file. It may say more than the one in config.json."""
        for name, method in side_files().items():
            if self.folder and (path := self.folder / name).exists():
                return StoredBlock({"quant_method": method} | read_document(path), str(path))
        return None

    def is_quantized(self, block: Mapping[str, Any] | None) -> bool:
        """For a FastDeploy block or none: the headers decide, or without them its own flags."""
        if self.tensors and (block is not None or not self.remote):
            return not markers().isdisjoint(name.rpartition(".")[2] for name in self.tensors)
        if self.config.get("is_quantized") is True or block is None:
            return self.config.get("is_quantized") is True
        block = tidy(block)
        if "is_quantized" in block:
            return block["is_quantized"] is True
        return not block.keys() & {"is_moe_quantized", "kv_cache_quant_type"}

    @cached_property
    def weights(self) -> Path | None:
        """The file that holds the model's weights, or the index of their shards."""
        if self.folder is None:
            return None
        return find_weights(self.folder, self.config, self.variant, self.use_safetensors)

    @property
    def weight_files(self) -> list[Path]:
        """The files that hold the tensors."""
        if self.weights and self.weights.suffix == ".json":
            return [self.weights.parent / name for name in shard_names(self.weights)]
        return [self.weights] if self.weights else []

    @property
    def adapter_files(self) -> list[Path]:
        """Those of a PEFT adapter that lies beside the weights. transformers applies it."""
        if not (self.folder and (self.folder / ADAPTER_CONFIG).exists()):
            return []
        return [self.folder / name for name in ADAPTER_FILES if (self.folder / name).exists()]

    def other_files(self) -> list[Path]:
        """What a quantized copy takes along: all but the weights and what describes them."""
        if self.folder is None:
            return []
        described = [self.folder / name for name in ("config.json", *side_files())]
        weights = {self.weights, *self.weight_files, *described}
        return [path for path in other_files(self.folder, self.config) if path not in weights]

    def require_weights(self) -> None:
        if self.tensors:
            return
        if self.weights:
            raise QuantizationError(f"{self.folder} holds no weights, only {self.weights.name}")
        names = weight_names(self.config, self.variant, self.use_safetensors)
        usual = [name for name in names if not name.endswith(".json")] or names
        raise QuantizationError(f"{self.folder} holds no weights, such as {abbreviate(usual)}")

    @cached_property
    def tensors(self) -> dict[str, Header]:
        """Every tensor's header; empty if there are no weights."""
        try:
            tensors = read_headers(self.weights) if self.weights else {}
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
