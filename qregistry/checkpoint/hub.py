"""Hub ids to local folders, fetching no more than is needed."""

import re
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from .headers import DTYPES, Header

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
CONFIG_FILES = ["config.json", "*quant*_config.json", "model_index.json"]
SIDE_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHT_FILES = (["model*.safetensors"], ["*.safetensors"], ["*.pdparams"], ["pytorch_model*.bin"])


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text)) and (
        "/" not in text or not Path(text).parent.is_dir()
    )


def download(repo: str, weights: bool, subfolder: str = "", **options: Any) -> Path:
    """The cached folder of a model, with its config files or with all that loading needs."""
    import huggingface_hub

    def fetch(patterns: list[str]) -> Path:
        try:
            inside = f"{subfolder.strip('/')}/" if subfolder else ""
            allowed, ignored = [inside + pattern for pattern in patterns], [f"{inside}*/*"]
            root = huggingface_hub.snapshot_download(
                repo, allow_patterns=allowed, ignore_patterns=ignored, **options
            )
            return Path(root, inside)
        except Exception as error:  # the client raises its HTTP library's errors too
            reason = str(error).strip().partition("\n")[0]
            raise QuantizationError(
                f"{repo} is not a folder, and Hugging Face does not serve it ({reason:.200})"
            ) from error

    if not weights:
        return fetch(CONFIG_FILES)
    for patterns in WEIGHT_FILES:
        folder = fetch(SIDE_FILES + patterns)
        if any(folder.glob(patterns[0])):
            break
    return folder


def remote_headers(repo: str, **options: Any) -> dict[str, Header]:
    """Tensor headers by range requests; none if the Hub will not give them."""
    import huggingface_hub

    if options.get("local_files_only") or options.get("subfolder"):
        return {}
    try:
        files = huggingface_hub.get_safetensors_metadata(
            repo, revision=options.get("revision"), token=options.get("token")
        ).files_metadata
        return {
            name: Header(name, DTYPES[tensor.dtype], tuple(tensor.shape))
            for file in files.values()
            for name, tensor in file.tensors.items()
        }
    except Exception:  # headers only refine an answer that the config can give
        return {}
