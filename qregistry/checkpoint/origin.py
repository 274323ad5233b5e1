"""What a checkpoint's folder is called elsewhere."""

from pathlib import Path

from .adapters import base_folder


def hub_id_of(folder: Path) -> str | None:
    """The model that a folder of Hugging Face's cache holds; None for any other folder."""
    snapshots = base_folder(folder).parent
    kind, _, name = snapshots.parent.name.partition("--")
    return name.replace("--", "/") if (kind, snapshots.name) == ("models", "snapshots") else None


def name_or_path(folder: Path) -> str:
    """What loads the model again. An adapter records this as its base model."""
    return hub_id_of(folder) or str(base_folder(folder))
