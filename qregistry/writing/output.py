"""From an outline to a folder, a tensor at a time.

Shards are made in `<folder>.partial`, under names that no reader takes for a checkpoint's. A name
starts with a digest of the job, so a later run reuses exactly the shards that it would make itself.
"""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path

import numpy as np

from ..checkpoint.folder import SIDE_FILES, WEIGHT_FILES
from ..checkpoint.headers import DTYPES, NUMPY
from ..errors import QuantizationError
from .outline import Item, Outline, natural

SHARD_BYTES = 10**9
COMPANIONS = (
    *("tokenizer*", "vocab*", "merges*", "*tokens*.json", "*.model", "*.tiktoken", "tekken.json"),
    *("*.jinja", "*chat_template*", "generation_config.json", "*processor_config.json"),
    *("*.py", "LICENSE*", "NOTICE*"),
)
PATIENCE = 30  # seconds for a rank to start, and so clear the mark of an earlier failure
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_OURS = ("*.part", "*.shard", "*.done", "*.failed", "ready")

Progress = Callable[[int, int], None]  # bytes written and bytes in all, by this process


@dataclass(frozen=True)
class Destination:
    """Attributes:
    overwrite: Replace the checkpoint in a folder that is not empty. Other files stay.
    rank, ranks: This process's place among those that share the job.
    """

    folder: Path
    overwrite: bool = False
    shard_bytes: int = SHARD_BYTES
    rank: int = 0
    ranks: int = 1

    @classmethod
    def at(
        cls, folder: str | PathLike, overwrite: bool, shard_bytes: int, *place: int
    ) -> "Destination":
        self = cls(Path(folder).expanduser().resolve(), overwrite, shard_bytes, *place)
        self.check()
        return self

    @property
    def staging(self) -> Path:
        return self.folder.parent / f"{self.folder.name}.partial"

    def check(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise QuantizationError(f"{self.folder} is a file; name a folder to write")
        if self.folder.exists() and any(self.folder.iterdir()) and not self.overwrite:
            raise QuantizationError(
                f"{self.folder} is not empty; name another folder, or replace the checkpoint there "
                "with --overwrite (overwrite=True)"
            )
        for path in self.staging.iterdir() if self.staging.exists() else ():
            if not any(map(path.match, _OURS)):
                raise QuantizationError(f"{self.staging} is in the way; rename it")


def write(outline: Outline, to: Destination, progress: Progress | None = None) -> None:
    shards = _shards(outline.items, to.shard_bytes)
    job, resumable = _digest(outline, shards), outline.contents.stamp is not None
    paths = [to.staging / f"{job}-{number}.shard" for number in range(len(shards))]
    own = list(zip(paths, shards, strict=True))[to.rank :: to.ranks]
    total, done = sum(_size(items) for _, items in own), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    failed, started = to.staging / f"{job}-{to.rank}.failed", time.time()
    to.staging.mkdir(parents=True, exist_ok=True)
    try:
        for path in to.staging.iterdir():
            if path == failed or (path.is_file() and not path.name.startswith(job)):
                path.unlink(missing_ok=True)
        for path, items in own:
            if path.exists():
                advance(_size(items))
            else:
                _write_shard(path, items, advance)
        _gather(to, job, started)
        if to.rank == 0:
            _publish(outline, to, dict(zip(paths, shards, strict=True)))
    except BaseException as error:
        kept = resumable and any(path.exists() for path in paths)
        if to.ranks > 1:
            with suppress(OSError):
                failed.touch()
        elif not kept:
            shutil.rmtree(to.staging, ignore_errors=True)
        if isinstance(error, OSError):
            again = "; run the same command again to go on from the finished shards" * kept
            raise QuantizationError(f"{to.folder} was not written: {error}{again}") from error
        raise


def _size(items: list[Item]) -> int:
    return sum(header.nbytes for item in items for header in item.headers)


def _shards(items: list[Item], limit: int) -> list[list[Item]]:
    shards: list[list[Item]] = [[]]
    filled = 0
    for item in sorted(items, key=lambda item: natural(item.headers[0].name)):
        if filled and filled + _size([item]) > limit:
            shards, filled = [*shards, []], 0
        shards[-1].append(item)
        filled += _size([item])
    return shards


def _digest(outline: Outline, shards: list[list[Item]]) -> str:
    """Of all that the shards' bytes depend on."""
    contents = outline.contents
    schemes = [(name, matrix.scheme) for name, matrix in contents.matrices.items()]
    headers = [[item.headers for item in items] for items in shards]
    source = contents.stamp or uuid.uuid4()
    facts = version("qregistry"), source, outline.documents, schemes, headers
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _write_shard(path: Path, items: list[Item], advance: Callable[[int], None]) -> None:
    """A safetensors file. Its header is known in advance, so no tensor waits in memory."""
    headers = {header.name: header for item in items for header in item.headers}
    table: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    cursors, end = {}, 0
    for header in sorted(headers.values(), key=lambda h: -NUMPY[h.dtype].itemsize):  # aligned
        cursors[header.name], end = end, end + header.nbytes
        table[header.name] = {
            "dtype": _CODES[header.dtype],
            "shape": header.shape,
            "data_offsets": (cursors[header.name], end),
        }
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    part = path.with_suffix(f".{uuid.uuid4().hex[:8]}.part")
    for stale in path.parent.glob(f"{path.stem}.*.part"):
        stale.unlink(missing_ok=True)
    try:
        with part.open("wb") as file:
            start = file.write(len(text).to_bytes(8, "little") + text)
            for name, array in (pair for item in items for pair in item.make()):
                data = _bytes(name, array, headers[name].dtype)
                file.seek(start + cursors[name])
                cursors[name] += file.write(data.data)
                advance(len(data))
                del array, data  # before the next one is made
            if odd := [
                name for name, at in cursors.items() if at != table[name]["data_offsets"][1]
            ]:
                raise QuantizationError(f"{odd[0]} does not have the size that its scheme implies")
            file.flush()
            os.fsync(file.fileno())
        part.rename(path)
    finally:
        part.unlink(missing_ok=True)


def _bytes(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return np.ascontiguousarray(array, NUMPY[dtype]).reshape(-1).view(np.uint8)
    except FloatingPointError:
        raise QuantizationError(f"{name} is too large for {dtype}; use bfloat16") from None


def _gather(to: Destination, job: str, started: float) -> None:
    """Rank 0 returns once every rank has finished, and the others once it has published.

    Ranks meet through files. Rank 0 first clears the marks, so only living ranks' count.
    """
    marks = [to.staging / f"{job}-{rank}.done" for rank in range(1, to.ranks)]
    for mark in marks if to.rank == 0 else ():
        mark.unlink(missing_ok=True)
    while to.rank or not all(mark.exists() for mark in marks):
        with suppress(FileNotFoundError):
            for failed in to.staging.glob("*.failed"):
                if failed.stat().st_mtime > started or time.time() > started + PATIENCE:
                    raise QuantizationError("another rank failed; its message says why")
        try:
            if to.rank and not marks[to.rank - 1].exists():
                marks[to.rank - 1].touch()
        except FileNotFoundError:  # the staging folder is removed last of all
            return
        time.sleep(0.05)


def _publish(outline: Outline, to: Destination, shards: dict[Path, list[Item]]) -> None:
    """All that needs space is written first; after that, files are only renamed."""
    ready, source = to.staging / "ready", outline.contents.folder
    shutil.rmtree(ready, ignore_errors=True)
    ready.mkdir()
    found = {path for pattern in COMPANIONS for path in source.glob(pattern)} if source else ()
    for path in (each for top in found for each in (top, *top.glob("*.jinja")) if each.is_file()):
        assert source is not None
        (ready / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, ready / path.relative_to(source))
    documents = outline.contents.documents | outline.documents
    stem = (
        "diffusion_pytorch_model" if "_diffusers_version" in documents["config.json"] else "model"
    )
    names = [f"{stem}.safetensors"]
    if len(shards) > 1:
        names = [f"{stem}-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
        documents[f"{stem}.safetensors.index.json"] = {
            "metadata": {"total_size": sum(map(_size, shards.values()))},
            "weight_map": {
                header.name: name
                for name, items in zip(names, shards.values(), strict=True)
                for item in items
                for header in item.headers
            },
        }
    for name, document in documents.items():
        (ready / name).write_text(json.dumps(document, indent=2) + "\n")
    to.check()
    for path, name in zip(shards, names, strict=True):
        path.rename(ready / name)
    if to.folder.exists():
        _move_into(to.folder, ready)
    else:
        ready.rename(to.folder)
    # In one step, since waiting ranks would put their marks back.
    shutil.rmtree(to.staging.rename(to.staging.with_suffix(f".{uuid.uuid4().hex}")))


def _move_into(folder: Path, ready: Path) -> None:
    """config.json goes first and comes last, so the folder is never a mix that could be loaded."""
    weights = [name.replace(".", glob) for name in WEIGHT_FILES for glob in (".", "-*-of-*.")]
    for pattern in (
        "config.json",
        *SIDE_FILES,
        *weights,
        *(f"{n}.index.json" for n in WEIGHT_FILES),
    ):
        for path in folder.glob(pattern):
            path.unlink()
    files = [path for path in ready.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path.name == "config.json"):
        new = folder / path.relative_to(ready)
        new.parent.mkdir(exist_ok=True)
        new.unlink(missing_ok=True)  # it may be a link into a cache
        shutil.move(path, new)
