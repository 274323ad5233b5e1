"""A pipeline's denoisers, which a flag applies to; calibrating and saving a pipeline."""

import copy
import re
from collections.abc import Iterable, Mapping
from functools import partial
from os import PathLike

import torch
from diffusers import DiffusionPipeline
from torch import nn

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.calibration import Calibration
from qregistry.checkpoint.staging import Staging
from qregistry.writing.card import with_card
from qregistry.writing.choice import FLOAT, choose, format_named
from qregistry.writing.destination import Destination
from qregistry.writing.from_model import protect_original, read_model, source_folder
from qregistry.writing.output import write
from qregistry.writing.pretrained import is_quantized
from qregistry.writing.source import companions

DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\w+)?|prior")


def denoisers(pipeline: DiffusionPipeline) -> dict[str, nn.Module]:
    parts = {name: part for name, part in pipeline.components.items() if part is not None}
    if found := {n: _uncompiled(part) for n, part in parts.items() if DENOISER.fullmatch(n)}:
        return found
    raise no_denoiser(type(pipeline).__name__, parts)


def no_denoiser(pipeline: object, parts: Iterable[str]) -> QuantizationError:
    return QuantizationError(
        f"{pipeline} has no transformer or unet; load or quantize one of its parts by itself "
        f"({abbreviate(parts, 10)})"
    )


def calibration(pipeline: DiffusionPipeline, calls: object) -> Calibration:
    """Each call of the pipeline is a prompt, its keywords, or a function."""
    options = Calibration.of(calls)
    if isinstance(options.data, str | PathLike):
        raise QuantizationError(
            "a pipeline is calibrated on its own calls; pass a list of prompts, or of dicts of "
            "its arguments"
        )

    def run(seed: int, call: object, _: nn.Module) -> object:
        if callable(call):
            return call(pipeline)
        keywords = call if isinstance(call, Mapping) else {"prompt": call}
        return pipeline(**{"generator": torch.Generator().manual_seed(seed), **keywords})

    is_one = isinstance(options.data, Mapping) or callable(options.data)
    seeded = enumerate([options.data] if is_one else options.data, options.seed)
    # A loop cannot be run block by block, so GPTQ would hold every layer's statistics at once.
    rounding = "nearest" if options.rounding == "auto" else options.rounding
    data = [partial(run, seed, call) for seed, call in seeded]
    return options.model_copy(update={"data": data, "rounding": rounding})


def save(
    pipeline: DiffusionPipeline,
    folder: str | PathLike,
    format: str | None,
    overwrite: bool,
    shard_bytes: int,
) -> None:
    """diffusers writes the index and the float parts; each quantized part is saved as usual."""
    to = Destination.at(folder, overwrite, shard_bytes)
    drafts = []

    def save_part(part: nn.Module, folder: str) -> None:
        drafts.append(choose(read_model(part), format))
        write(drafts[-1], Destination.at(folder, shard_size=to.shard_bytes), has_card=False)

    twin = copy.copy(pipeline)
    source = source_folder(pipeline)
    parts = {name: _uncompiled(part) for name, part in pipeline.components.items()}
    quantized = {name: part for name, part in parts.items() if is_quantized(part)}
    if format and format_named(format) != FLOAT and not quantized:
        raise QuantizationError(f"nothing is quantized, so there is nothing to store as {format}")
    for name, part in quantized.items():
        origin = source_folder(part)
        protect_original(origin, to)
        if origin and (origin.parent / "model_index.json").exists():
            source = origin.parent  # the pipeline's own path may be relative to an earlier folder
        vars(twin)[name] = stand_in = copy.copy(part)
        stand_in.save_pretrained = partial(save_part, part)
    # A file of weights at the top is the whole pipeline again, for other programs.
    others = {
        name: path
        for name, path in companions(source, to.folder, with_adapter=False).items()
        if name.partition("/")[0] not in pipeline.config
        and path.suffix not in (".safetensors", ".ckpt")
    }
    with to.reporting(), Staging(to.folder) as staging:
        twin.save_pretrained(staging.new, max_shard_size=to.shard_bytes)
        to.publish(staging, with_card(others, source, drafts, staging.scratch))


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)
