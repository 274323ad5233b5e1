"""From a draft to a folder, a tensor at a time.

Shards are made in the staging folder, under names that no reader takes for a checkpoint's. A name
starts with a digest of the job, so a later run reuses exactly the shards that it would make itself.
"""

import hashlib
import json
import os
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qregistry.base.arrays import numpy_dtype
from qregistry.base.errors import QuantizationError
from qregistry.base.threads import unpin
from qregistry.checkpoint.headers import DTYPES, ITEM_SIZES, Header
from qregistry.checkpoint.weights import ADAPTER_CONFIG, with_variant

from .card import README, with_card
from .contents import natural_order
from .destination import Destination
from .draft import Draft
from .folds import write_folds
from .items import TensorGroup
from .ranks import Job
from .source import companions

PENDING_WRITES = 4  # a quantized layer's tensors
SYNC_BYTES = 32 << 20  # that go to the disk at a time, while later tensors are made
_CODES = {dtype: code for code, dtype in DTYPES.items()}

Progress = Callable[[int, int], None]  # bytes written and bytes in all, by this process


def write(
    draft: Draft,
    to: Destination,
    progress: Progress | None = None,
    notify: Callable[[str], None] = lambda message: None,
    *,
    files: Mapping[str, Path] = {},
    command: str | None = None,
    has_card: bool = True,
) -> list[str]:
    """Returns the names of the files that this process put in the folder.

    Args:
        files: These come along, by name, besides the source's.
        command: The command line that is writing it, for the model card.
    """
    contents = draft.contents
    shards = _shards(draft.items, to.shard_bytes)
    job = Job(to, _digest(draft, shards))
    staging = job.staging
    paths = [staging.scratch / f"{job.digest}-{number}.shard" for number in range(len(shards))]
    own = list(zip(paths, shards, strict=True))[to.rank :: to.ranks]
    total = sum(_size(items) for _, items in own)
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    with to.reporting(), job.running():
        try:
            for path, items in own:
                if path.exists():
                    advance(_size(items))
                else:
                    _write_shard(path, items, advance)
            job.gather(notify)
            if to.rank:
                return []
            _assemble(draft, staging.new, dict(zip(paths, shards, strict=True)), to.variant)
            others = companions(contents.folder, to.folder, contents.stored_adapter)
            others.update(files)
            if has_card:
                others = with_card(others, contents.folder, [draft], staging.scratch, command)
            return to.publish(staging, others)
        except BaseException as error:
            staging.keep_scratch = contents.stamp is not None and any(map(Path.exists, paths))
            if staging.keep_scratch and isinstance(error, OSError):
                error.add_note("run the same command again to go on from the finished shards")
            raise


def file_bytes(draft: Draft, shard_bytes: int) -> int:
    """The size of the weight files that `write` would make."""
    shards = _shards(draft.items, shard_bytes)
    return sum(len(_heading(_headers(items))[0]) + _size(items) for items in shards)


def _size(items: list[TensorGroup]) -> int:
    return sum(header.nbytes for item in items for header in item.headers)


def _shards(items: list[TensorGroup], limit: int) -> list[list[TensorGroup]]:
    shards: list[list[TensorGroup]] = [[]]
    filled = 0
    for item in sorted(items, key=lambda item: natural_order(item.headers[0].name)):
        if filled and filled + _size([item]) > limit:
            shards.append([])
            filled = 0
        shards[-1].append(item)
        filled += _size([item])
    return shards


def _digest(draft: Draft, shards: list[list[TensorGroup]]) -> str:
    """Of all that the shards' bytes depend on."""
    contents = draft.contents
    schemes = [(name, matrix.scheme) for name, matrix in contents.matrices.items()]
    headers = [[item.headers for item in items] for items in shards]
    source = contents.stamp or uuid.uuid4()
    facts = version("qregistry"), source, draft.documents, schemes, headers
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _heading(headers: Mapping[str, Header]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """How a safetensors file of these tensors begins, and where each lies in the rest of it."""
    table: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    spans = {}
    end = 0
    for header in sorted(headers.values(), key=lambda h: -ITEM_SIZES[h.dtype]):  # aligned
        spans[header.name] = end, end + header.nbytes
        end += header.nbytes
        table[header.name] = {
            "dtype": _CODES[header.dtype],
            "shape": header.shape,
            "data_offsets": spans[header.name],
        }
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, spans


def _headers(items: list[TensorGroup]) -> dict[str, Header]:
    return {header.name: header for item in items for header in item.headers}


def _write_shard(path: Path, items: list[TensorGroup], advance: Callable[[int], None]) -> None:
    """A safetensors file. Its header is known in advance, so no tensor waits in memory."""
    headers = _headers(items)
    heading, spans = _heading(headers)
    cursors = {name: start for name, (start, _) in spans.items()}  # where the next bytes go
    part = path.with_suffix(f".{uuid.uuid4().hex[:8]}.part")
    for stale in path.parent.glob(f"{path.stem}.*.part"):
        stale.unlink(missing_ok=True)
    try:
        with part.open("wb") as file, _thread() as writer, _thread() as syncer:
            start, made = file.write(heading), 0
            pending: deque[Future] = deque()  # written while the next tensors are made
            syncs: list[Future] = []
            for name, array in (pair for item in items for pair in item.make()):
                data = _bytes(name, array, headers[name].dtype)
                pending.append(writer.submit(_write_at, file, start + cursors[name], data))
                cursors[name] += len(data)
                made += len(data)
                del array, data  # before the next one is made
                while len(pending) > PENDING_WRITES:
                    advance(pending.popleft().result())
                if made // SYNC_BYTES > len(syncs):
                    syncs.append(syncer.submit(os.fsync, file.fileno()))
            for each in pending:
                advance(each.result())
            for each in syncs:
                each.result()  # the system reports a failed write only once
            for name, cursor in cursors.items():
                if cursor != spans[name][1]:
                    raise QuantizationError(f"{name} lacks the size that its scheme implies")
            file.flush()
            os.fsync(file.fileno())
        part.rename(path)
    finally:
        part.unlink(missing_ok=True)


def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, initializer=unpin)


def _write_at(file: BinaryIO, position: int, data: np.ndarray) -> int:
    file.seek(position)
    return file.write(data.data)


def _bytes(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(array, numpy_dtype(dtype)).reshape(-1).view(np.uint8)
    except FloatingPointError:
        raise QuantizationError(f"{name} is too large for {dtype}; use bfloat16") from None


def _assemble(
    draft: Draft, folder: Path, shards: dict[Path, list[TensorGroup]], variant: str | None
) -> None:
    if draft.contents.save_adapter:
        draft.contents.save_adapter(str(folder))
        (folder / README).unlink(missing_ok=True)  # PEFT's blank card would hide the source's
        if not (folder / ADAPTER_CONFIG).exists():
            raise QuantizationError(
                "only an adapter named default is loaded with a checkpoint; save this one by "
                "itself with save_pretrained, and unload it to save the model"
            )
    documents = draft.contents.documents | draft.documents
    is_diffusers = "_diffusers_version" in documents["config.json"]
    stem = "diffusion_pytorch_model" if is_diffusers else "model"
    names = [with_variant(f"{stem}.safetensors", variant)]
    if (count := len(shards)) > 1:
        prefix = names[0].removesuffix(".safetensors")
        names = [f"{prefix}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        documents[with_variant(f"{stem}.safetensors.index.json", variant)] = {
            "metadata": {"total_size": sum(map(_size, shards.values()))},
            "weight_map": {
                header.name: name
                for name, items in zip(names, shards.values(), strict=True)
                for item in items
                for header in item.headers
            },
        }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    for path, name in zip(shards, names, strict=True):
        try:
            os.link(path, folder / name)  # the shard can then be reused if publishing fails
        except OSError:
            path.rename(folder / name)
    write_folds(folder, draft.contents)
