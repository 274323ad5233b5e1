"""The Hugging Face Hub: fetching no more of a model than is needed, and uploading one."""

import re
from pathlib import Path
from typing import Any

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError

from .adapters import is_adapter_folder
from .headers import DTYPES, Header
from .signatures import side_files
from .weights import ADAPTER_CONFIG, ADAPTER_FILES, find_weights, shard_names, weight_names

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")
COMPANIONS = [
    *("*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.tiktoken"),
    *("*.npz", "*.yaml", "*.md", "LICENSE*", "NOTICE*", *ADAPTER_FILES),
    "[0-9]_*/*",  # sentence-transformers' modules, and the only subfolders that are fetched
]
NEEDED = ["config.json", "generation_config.json", "*.npz", *ADAPTER_FILES]  # to load it rightly


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text)) and (
        "/" not in text or not Path(text).parent.is_dir()
    )


def download(
    repo: str,
    weights: bool,
    subfolder: str = "",
    trust_remote_code: bool | None = False,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    **options: Any,
) -> Path:
    """The cached folder of a model, with its config files or with all that loading needs.

    Its Python files are fetched only with `trust_remote_code`.
    """
    import huggingface_hub

    def fetch(patterns: list[str]) -> Path:
        inside = f"{subfolder.strip('/')}/" if subfolder else ""
        allowed = [inside + pattern for pattern in patterns]
        ignored = [f"{inside}[!0-9]*/*"] + ([] if trust_remote_code else ["*.py"])
        try:
            root = huggingface_hub.snapshot_download(
                repo, allow_patterns=allowed, ignore_patterns=ignored, **options
            )
        except Exception as error:  # the client raises its HTTP library's errors too
            raise QuantizationError(_why_not(repo, error)) from error
        return Path(root, inside).absolute()

    code = ["*.py"] if trust_remote_code else []
    if not weights:
        folder = fetch(["config.json", "model_index.json", ADAPTER_CONFIG, *side_files(), *code])
        if not is_adapter_folder(folder):
            return folder
    try:
        folder = fetch([*COMPANIONS, *code])
    except QuantizationError as error:
        if not hasattr(error.__cause__, "snapshot_path"):
            raise
        # Offline, from a cache that another program filled with only what it needed.
        folder = fetch([*NEEDED, *side_files(), *code])
    if is_adapter_folder(folder):
        return folder
    config = read_document(folder / "config.json") if (folder / "config.json").exists() else {}
    for name in weight_names(config, variant, use_safetensors):
        if not name.endswith(".json"):  # indexes came with the companions
            fetch([name])
        if (folder / name).exists():
            break
    else:
        fetch(["*model*.safetensors", "*model*.pdparams"])
    found = find_weights(folder, config, variant, use_safetensors)
    return fetch(shard_names(found)) if found and found.suffix == ".json" else folder


def upload(
    folder: Path,
    names: list[str],
    repo_id: str | None = None,
    token: str | bool | None = None,
    private: bool | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> None:
    """Commit some of a folder's files to a repository, by default one of the folder's name."""
    import huggingface_hub

    api = huggingface_hub.HfApi(token=token)
    try:
        repo = api.create_repo(repo_id or folder.name, private=private, exist_ok=True).repo_id
        if api.file_exists(repo, "README.md"):  # the user may have written that card on the Hub
            names = [name for name in names if name != "README.md"]
        files = [huggingface_hub.CommitOperationAdd(name, folder / name) for name in names]
        message = commit_message or "Upload quantized model"
        api.create_commit(repo, files, commit_message=message, create_pr=create_pr)
    except Exception as error:  # the client raises its HTTP library's errors too
        raise QuantizationError(f"{folder} was written, but not uploaded: {error}") from error


def _why_not(repo: str, error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    causes = (error, error.__cause__)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{repo} is a gated model; ask for access on its Hugging Face page, then {log_in}"
    reason = str(error).strip().partition("\n")[0]
    message = f"{repo} is not a folder, and Hugging Face does not serve it ({reason:.200})"
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return f"{message}. Check the name; for a private model, {log_in}"
    return message


def remote_headers(repo: str, **options: Any) -> dict[str, Header]:
    """Tensor headers by range requests; none if the Hub will not give them."""
    import huggingface_hub

    if any(options.get(key) for key in ("local_files_only", "subfolder", "variant")):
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
