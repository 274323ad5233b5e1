"""sentence-transformers as a model library, and what qregistry changes in it.

Once something is quantized:
- `Module.save_torch_weights` writes dequantized weights, since a small module such as Dense has no
  config in which to name a format. The large ones are transformers models, and are saved as such.
- A model's `save` keeps what the model card says of the quantization.
"""

import copy
import sys
import tempfile
from functools import partial
from os import PathLike
from pathlib import Path

from torch import nn

from qregistry.calibration.harness import intercepted
from qregistry.checkpoint.staging import files_in
from qregistry.loading.library import ModelLibrary, Saver
from qregistry.loading.state import QuantizationState
from qregistry.writing.card import README, read_card, section_of, write_card
from qregistry.writing.choice import choose
from qregistry.writing.destination import Destination
from qregistry.writing.from_model import protect_original, read_model, source_folder
from qregistry.writing.output import write
from qregistry.writing.pretrained import Save, intercept
from qregistry_torch_core.dequantizing import dequantize

# Where `Module` and the models' base class lie in the present release, and in earlier ones.
_MODULE_HOMES = ("sentence_transformers.base.modules.module", "sentence_transformers.models.Module")
_MODEL_HOME = "sentence_transformers.base.model"


class SentenceTransformers(ModelLibrary):
    name = "sentence_transformers"
    backend = "torch"

    def finish(self, model: nn.Module) -> None:
        """The transformers model is saved by itself, so it too must know its method."""
        inner = getattr(model, "transformers_model", None)
        if inner is not None and not QuantizationState.of(inner).config:
            QuantizationState(QuantizationState.of(model).config, source_folder(inner)).attach(
                inner
            )

    def saver(self, model: nn.Module) -> Saver | None:
        first = next(model.children(), nn.Identity())
        inner = getattr(model, "transformers_model", None)
        is_in_root = getattr(first, "save_in_root", False) and inner in first.children()
        return partial(_save, model) if is_in_root else None


LIBRARY = SentenceTransformers()


def apply() -> None:
    if home := next(filter(None, map(sys.modules.get, _MODULE_HOMES)), None):
        intercept(home.Module, "save_torch_weights", _save_dequantized)
    if home := sys.modules.get(_MODEL_HOME):
        intercept(home.BaseModel, "_create_model_card", _keep_our_section)


def _save(
    model: nn.Module, folder: str | PathLike, format: str | None, overwrite: bool, shard_bytes: int
) -> None:
    """The transformers model is the checkpoint, and the library's own files come along."""
    to = Destination.at(folder, overwrite, shard_bytes)
    inner = model.transformers_model
    contents = read_model(inner)
    protect_original(contents.folder, to)
    with tempfile.TemporaryDirectory() as own:
        with intercepted(inner, "save_pretrained", lambda *_, **__: None):
            model.save(own, create_model_card=False)
        files = {name: Path(own, name) for name in files_in(Path(own))}
        write(choose(contents, format), to, files=files)


def _save_dequantized(
    original: Save, module: nn.Module, /, *arguments: object, **keywords: object
) -> object:
    twin = copy.deepcopy(module)
    dequantize(twin)
    return original(twin, *arguments, **keywords)


def _keep_our_section(
    original: Save, model: nn.Module, folder: str, /, *arguments: object, **keywords: object
) -> None:
    """The library writes its card over ours. Only after training has it something new to say."""
    path = Path(folder, README)
    saved = read_card(path)
    if saved and "generated_from_trainer" not in model.model_card_data.tags:
        return
    original(model, folder, *arguments, **keywords)
    if section := section_of(saved):
        write_card(path, read_card(path), section)
