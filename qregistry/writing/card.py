"""An output's model card: the source's, with one section on how its weights were quantized."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from qregistry.checkpoint.adapters import base_folder
from qregistry.checkpoint.origin import fetch_card, hub_id_of
from qregistry.checkpoint.weights import ADAPTER_CONFIG
from qregistry.formats import FORMATS

from .choice import FLOAT
from .draft import Draft
from .readers import RELEASES
from .source import is_quantized

if TYPE_CHECKING:
    from huggingface_hub import RepoCard

README = "README.md"
_TAG = "qregistry"
_BEGIN, _END = "<!-- qregistry: begin -->", "<!-- qregistry: end -->"
_SECTION = re.compile(rf"^{_BEGIN}\s*$.*?^{_END}\s*(?=^|\Z)", re.MULTILINE | re.DOTALL)
_FOLDS = (
    "Calibration rescaled the channels of this model's norms and layers. An adapter that was "
    "trained on the float model therefore needs qregistry, which accounts for that. Other programs "
    "load such an adapter without an error, and compute wrong results."
)


def with_card(
    files: dict[str, Path],
    source: Path | None,
    drafts: Sequence[Draft],
    scratch: Path,
    command: str | None = None,
) -> dict[str, Path]:
    """An output's other files, with a card in `scratch` in place of the source's, if it needs one.

    Args:
        drafts: The model's, or those of a pipeline's quantized parts.
    """
    original = read_card(files.get(README) or (fetch_card(source) if source else None))
    earlier = section_of(original)
    drafts = [each for each in drafts if each.contents.matrices or each.contents.cache]
    if not (drafts or earlier):
        return files
    # The id of a quantized source is not that of the base model, which its own card may name.
    is_base = source is not None and not earlier and not is_quantized(source)
    base = hub_id_of(source) if source and is_base else None
    section = ""
    if drafts:
        has_adapter = ADAPTER_CONFIG in files or any(d.contents.save_adapter for d in drafts)
        section = _section(drafts, source, earlier, command, has_adapter)
    is_packed = any(each.format != FLOAT for each in drafts)
    scratch.mkdir(exist_ok=True)
    write_card(scratch / README, original, section, base, is_packed)
    return files | {README: scratch / README}


def read_card(path: Path | None) -> str:
    """Bytes that are not UTF-8 are written back as they were."""
    if path is None or not path.is_file():
        return ""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def section_of(card: str) -> str:
    found = _SECTION.search(card)
    return found[0] if found else ""


def write_card(
    path: Path, original: str, section: str, base: str | None = None, is_packed: bool = True
) -> None:
    """`original`, with this section in place of any earlier one. `base` is a hub id."""
    original = _SECTION.sub("", original)
    if card := _parse(original):
        data = card.data
        tags = data.get("tags") or []
        tags = [tag for tag in (tags if isinstance(tags, list) else [tags]) if tag != _TAG]
        data["tags"] = [*tags, _TAG] if is_packed else tags or None
        if base:
            data["base_model"] = base
        if base and is_packed:
            data["base_model_relation"] = "quantized"
        elif not is_packed and data.get("base_model_relation") == "quantized":
            data["base_model_relation"] = None
        card.text = "\n" + section + card.text.lstrip("\n")
        text = str(card)
    else:  # metadata that does not parse is still the author's, and must stay on top
        text = f"{original.rstrip()}\n\n{section}"
    path.write_text(text, encoding="utf-8", errors="surrogateescape")


def reader_line(name: str, loads: bool, reason: str | None) -> str:
    if loads:
        return f"{name} loads it {reason or ''}".rstrip()
    return f"{name} does not load it: {reason}"


def _parse(text: str) -> "RepoCard | None":
    from huggingface_hub import RepoCard  # slow to import

    has_metadata = text.lstrip().startswith("---")
    try:
        return RepoCard(text if has_metadata else f"---\n{{}}\n---\n{text}")
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        return None


def _section(
    drafts: Sequence[Draft],
    source: Path | None,
    earlier: str,
    command: str | None,
    has_adapter: bool,
) -> str:
    """`earlier` is the source's section, which knows more of the model's past than its files do."""
    first = drafts[0]
    facts = dict(re.findall(r"^- (Base model|Method): (.*)$", earlier, re.MULTILINE))
    if source and "Base model" not in facts:
        facts["Base model"] = _name(source)
    method = first.contents.preferred
    if method and not (method in FORMATS and "Method" in facts):  # else that is the stored format
        facts["Method"] = _code(method)
    schemes = Counter(str(m.scheme) for each in drafts for m in each.contents.matrices.values())
    facts["Layers"] = "; ".join(f"{count} in {scheme}" for scheme, count in schemes.most_common())
    facts["KV cache"] = str(first.contents.cache or "")
    facts["Format"] = _code(first.format)
    size = sum(header.nbytes for each in drafts for item in each.items for header in item.headers)
    facts["Size"] = f"{size / 1e6:,.1f} MB"
    is_pipeline = source and (source / "model_index.json").exists()
    if is_pipeline:
        facts["Size"] += " in the quantized parts"
    order = ("Base model", "Method", "Layers", "KV cache", "Format", "Size")
    title = "Quantized, and stored as floats" if first.format == FLOAT else "Quantized"
    paragraphs = [
        f"## {title} with qregistry {version('qregistry')}",
        "\n".join(f"- {key}: {facts[key]}" for key in order if facts.get(key)),
    ]
    commands = re.findall(r"^    (qregistry\b.*)$", earlier, re.MULTILINE)
    commands.append(" ".join((command or "qregistry.save(model, OUT)  # from Python").split()))
    paragraphs += [
        "It was made with:",
        "\n".join(f"    {each}" for each in dict.fromkeys(commands)),
    ]
    if first.verdicts and not is_pipeline:
        readers = [
            f"- {reader_line(name, v.loads, v.reason)}." for name, v in first.verdicts.items()
        ]
        paragraphs.append("\n".join(["- `qregistry.load` loads it.", *readers]))
        paragraphs.append(f"This holds for {RELEASES}. Other releases may differ.")
    if has_adapter:
        paragraphs.append("A PEFT adapter lies beside the weights, and is not merged into them.")
    if any(each.contents.folds for each in drafts):
        paragraphs.append(_FOLDS)
    paragraphs.append("Anything else in this card, scores included, describes the base model.")
    return "\n\n".join([_BEGIN, *paragraphs, _END, ""])


def _name(source: Path) -> str:
    """Of a local folder, only the last part is told."""
    if hub_id := hub_id_of(source):
        return f"[{hub_id}](https://huggingface.co/{hub_id})"
    return _code(base_folder(source).name)


def _code(text: str) -> str:
    """On one line, and never taken for markup."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
