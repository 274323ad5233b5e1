"""What a checkpoint's folder is called elsewhere, and its card there."""

import re
from pathlib import Path

from qregistry.base.errors import warn

from .adapters import base_folder


def hub_id_of(folder: Path) -> str | None:
    """The model that a folder of Hugging Face's cache holds; None for any other folder."""
    snapshots = base_folder(folder).parent
    kind, _, name = snapshots.parent.name.partition("--")
    return name.replace("--", "/") if (kind, snapshots.name) == ("models", "snapshots") else None


def name_or_path(folder: Path) -> str:
    """What loads the model again. An adapter records this as its base model."""
    return hub_id_of(folder) or str(base_folder(folder))


def fetch_card(folder: Path) -> Path | None:
    """The card of a cached revision. `from_pretrained` leaves it, and the licence, on the Hub."""
    folder = base_folder(folder)
    if not ((repo := hub_id_of(folder)) and re.fullmatch("[0-9a-f]{40}", folder.name)):
        return None
    from huggingface_hub import errors, hf_hub_download

    try:
        cache = folder.parents[2]
        return Path(hf_hub_download(repo, "README.md", revision=folder.name, cache_dir=cache))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception:  # the client raises its HTTP library's errors too
        warn(f"{repo}'s model card could not be fetched; add its licence before you publish")
        return None
