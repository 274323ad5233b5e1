"""`push_to_hub` replaces a save's model card with the repository's, or else with a blank one."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import RepoCard
from torch import nn

from qregistry.calibration.harness import intercepted
from qregistry.writing.card import README, read_card

_BLANK = "This model card has been automatically generated"


def push_to_hub(original: Callable, model: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Upload our card in place of the blank one, with the tags that were asked for."""
    saved_card = ""

    def save(method: Callable, folder: str, **options: object) -> None:
        nonlocal saved_card
        method(folder, **options)
        saved_card = read_card(Path(folder, README))

    def upload(method: Callable, folder: str, *rest: object, **options: object) -> object:
        path = Path(folder, README)
        if saved_card and _BLANK in (blank := read_card(path)):
            card = RepoCard(saved_card)
            tags = [*card.data.get("tags", []), *RepoCard(blank).data.get("tags", [])]
            card.data["tags"] = list(dict.fromkeys(tags))
            card.save(path)
        return method(folder, *rest, **options)

    with (
        intercepted(model, "save_pretrained", save),
        intercepted(model, "_upload_modified_files", upload),
    ):
        return original(model, *args, **kwargs)
