"""A PEFT adapter's folder, as a checkpoint: its base model's files with its own beside them."""

import atexit
import shutil
import tempfile
from pathlib import Path

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError

from .weights import ADAPTER_CONFIG, ADAPTER_FILES

_BASE_LINK = ".base-model"

# Fine-tuning may change these too. The rest of its folder is the state of a trainer.
_OWN_FILES = (
    *(*ADAPTER_FILES, "generation_config.json", "*processor_config.json", "chat_template.*"),
    *("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model"),
)
# The tasks whose adapter brings a head, and how the names of the classes that have it end.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_BY_HAND = "load its base model, and add the adapter with peft's PeftModel.from_pretrained"


def is_adapter_folder(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()


def base_model_of(adapter: Path) -> str:
    """The folder or hub id that an adapter names."""
    name = read_document(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not (name and isinstance(name, str)) or is_adapter_folder(Path(name)):
        raise QuantizationError(
            f"{adapter / ADAPTER_CONFIG} names no base model in base_model_name_or_path; set that, "
            f"or {_BY_HAND}"
        )
    return name


def overlay(adapter: Path, base: Path) -> Path:
    """A temporary folder of links to the files of both."""
    _check(adapter, base)
    links = {path.name: path for path in base.iterdir() if path.name not in ADAPTER_FILES}
    links |= {path.name: path for pattern in _OWN_FILES for path in adapter.glob(pattern)}
    links[_BASE_LINK] = base
    temporary = tempfile.mkdtemp(prefix="qregistry-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    view = Path(temporary, adapter.name)
    view.mkdir()
    try:
        for name, path in links.items():
            (view / name).symlink_to(path, path.is_dir())
    except OSError as error:  # Windows may allow no links
        raise QuantizationError(f"{adapter} holds only an adapter; {_BY_HAND} ({error})") from error
    return view


def base_folder(folder: Path) -> Path:
    """The base model's own folder, if this one is an overlay; else the same."""
    link = folder / _BASE_LINK
    return link.resolve() if link.is_symlink() else folder


def _check(adapter: Path, base: Path) -> None:
    """Refuse what transformers would load in part, or not at all."""
    settings = read_document(adapter / ADAPTER_CONFIG)
    classes = read_document(base / "config.json").get("architectures") or [""]
    head = _HEADS.get(str(settings.get("task_type")), "")
    if not any((adapter / name).exists() for name in ADAPTER_FILES if name != ADAPTER_CONFIG):
        raise QuantizationError(f"{adapter} has no adapter_model.safetensors")
    if "num_virtual_tokens" in settings:
        raise QuantizationError(f"{adapter} holds a learnt prompt, not weights; {_BY_HAND}")
    if not str(classes[0]).endswith(head):
        raise QuantizationError(
            f"{adapter} is for a model{head}, and its base is a {classes[0]}; build that with "
            f"transformers' AutoModel{head}, and add the adapter with PeftModel.from_pretrained"
        )
