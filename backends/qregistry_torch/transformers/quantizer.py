"""qregistry inside transformers' `from_pretrained`.

transformers builds the model, places it and loads the float tensors. The quantized layers are
hidden from it as non-persistent buffers, and are filled afterwards from our own readers.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qregistry.api.finishing import finish_loading
from qregistry.backend import get_backend
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint import Checkpoint
from qregistry.checkpoint.weights import variants_in
from qregistry.config.flags import Spec, read_flag
from qregistry.config.resolution import resolve
from qregistry.kernels import check_activations
from qregistry.loading import Loader, Plan
from qregistry.naming.families import ACTIVATIONS, family_of
from qregistry.naming.names import without_numbers

from . import floats
from .naming import Naming


class QRegistryConfig(QuantizationConfigMixin):
    """`from_pretrained`'s `quantization_config`. Arguments are as for `qregistry.load`."""

    loader: Loader | None = None  # set by `qregistry.load`, which has made the plan already

    def __init__(
        self, quantization: Spec = None, activations: str = "auto", **stored: object
    ) -> None:
        check_activations(activations)
        self.quant_method = "qregistry"
        self.flag = None if stored else read_flag(quantization)
        self.activations = activations

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **_: object) -> "QRegistryConfig":
        return cls()  # the plan reads a stored block from the folder

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "flag": self.flag and self.flag.block}

    def __deepcopy__(self, memo: dict) -> "QRegistryConfig":
        return self


class QRegistryQuantizer(HfQuantizer):
    quantization_config: QRegistryConfig
    is_trainable = is_compileable = True
    loader: Loader | None = None

    def is_serializable(self, *_: object, **__: object) -> bool:
        return False  # qregistry's own writer takes over `save_pretrained`

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **_: object
    ) -> None:
        config = self.quantization_config
        self.loader = config.loader
        config.loader = None  # the config outlives the load
        self.by_qregistry = self.loader is not None
        if self.loader is None:
            checkpoint = _checkpoint(model, checkpoint_files)
            plan = Plan(checkpoint, resolve(config.flag, checkpoint))
            self.loader = Loader(plan, get_backend("torch"), config.activations)
        ours = {file.name for file in self.loader.plan.checkpoint.weight_files}
        has_tensors = bool(self.loader.plan.checkpoint.tensors)
        if has_tensors and {Path(file).name for file in checkpoint_files or ()} != ours:
            raise QuantizationError(
                f"qregistry reads {abbreviate(sorted(ours), 1)}, and transformers was told to read "
                "other files; load the model with qregistry.load"
            )
        naming = Naming(model)
        self.loader.rearranged = naming.rearranged(self.loader.plan)
        rename = partial(naming.rename, self.loader.plan)
        self.loader.match(model, rename, model.all_tied_weights_keys)
        readers = floats.readers(model, self.loader, naming)
        self.orphans = _prepare(model, self.loader)
        self.hidden = floats.hide(model, readers)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: object) -> None:
        loader = self.loader
        assert loader is not None
        self.loader = None
        for name, tensor in model.state_dict().items():  # transformers 5.17 leaves this to us
            if tensor.shape != (expected := self.shapes.get(name, tensor.shape)):
                raise misshapen(loader.plan.checkpoint, name, tensor.shape, expected)
        for placement in loader.placements:
            layer: nn.Module = placement.layer
            layer._non_persistent_buffers_set.clear()
        loader.fill()
        floats.restore(model, self.hidden)
        for name, source in self.orphans.items():
            stored = loader.planned(source)[0]
            values = stored.weight().effective() if stored.format else stored.module.read_weight()
            loader.backend.write(model.get_parameter(name), values)
        _record_conversions(model, loader)
        if not self.by_qregistry:
            finish_loading(model, loader)


def misshapen(
    checkpoint: Checkpoint, name: str, stored: torch.Size, expected: torch.Size
) -> QuantizationError:
    return QuantizationError(
        f"{checkpoint.folder}: {name} has the shape {list(stored)}, but config.json describes "
        f"one of {list(expected)}"
    )


def _record_conversions(model: PreTrainedModel, loader: Loader) -> None:
    """A save undoes the conversions that loading used, and none matches a name like `qweight`."""
    naming = Naming(model)
    for name in {re.sub(r"(?<=experts\.)\d+", "0", name) for name in loader.taken()}:
        naming.is_loaded(f"{name}.weight")  # marks the conversion as used
    used = model._weight_conversions
    known = [each.source_patterns for each in used]
    used += [c for c in naming.converters if c.was_used() and c.source_patterns not in known]


def _checkpoint(model: PreTrainedModel, files: list[str] | None) -> Checkpoint:
    if not files:
        return Checkpoint({})
    first = Path(files[0])
    folder = first.parent.resolve()
    if (folder / "config.json").exists():
        plain = Checkpoint.of(folder)
    else:
        plain = Checkpoint(model.config.to_dict() | {"quantization_config": None}, folder)
    # transformers names the files that it reads, but not the options that chose them.
    is_safetensors = first.suffix == ".safetensors"
    choices = (
        replace(plain, variant=variant, use_safetensors=is_safetensors)
        for variant in variants_in(folder)
    )
    return next((each for each in choices if folder / first.name in each.weight_files), plain)


def _prepare(model: PreTrainedModel, loader: Loader) -> dict[str, str]:
    """Returns the float weights that were tied to a layer that is now quantized, and that layer."""
    loader.prepare()
    kept_wide = [
        re.compile(p.replace("*", ".*")) for p in model._get_dtype_plan(model.config.dtype)
    ]
    for placement in loader.placements:
        layer: nn.Module = placement.layer
        layer._non_persistent_buffers_set.update(loader.backend.buffers(layer))
        if any(pattern.search(f"{placement.slot.name}.weight") for pattern in kept_wide):
            layer.to(torch.float32)
    quantized = {f"{each.slot.name}.weight" for each in loader.placements}
    orphans = {
        name: source.removesuffix(".weight")
        for name, source in model.all_tied_weights_keys.items()
        if source in quantized and name not in quantized and not _has_own_weight(loader, name)
    }
    model._keys_to_ignore_on_load_missing = {
        *(model._keys_to_ignore_on_load_missing or ()),
        *orphans,
    }
    untie(model)
    # These tensors are ours to read, so transformers need not report them.
    names = loader.taken() | {each.slot.name for each in loader.placements}
    names |= {name.removesuffix(".weight") for name in loader.dequantized}
    names.update(*loader.plan.dequantized.values())
    patterns = {re.escape(without_numbers(name)).replace(r"\*", r"\d+") for name in names}
    patterns |= {r"\.experts\.", r"\.(k|v|kv)_(scale|zero_point)$", r"\.cache[kv]_matmul\."}
    family = family_of(loader.plan.checkpoint.config)
    patterns |= set(map(re.escape, (*family.stacks, *family.bare_layers)))
    patterns.add(r"\.[kv]_proj\.output_scale$")
    patterns.add(rf"\.({'|'.join(sorted(ACTIVATIONS))})\.scales$")
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, *patterns}
    return orphans


def _has_own_weight(loader: Loader, name: str) -> bool:
    """A head may be stored with values of its own, whatever the model's class declares."""
    return any(not part.tied_to for part in loader.planned(name.removesuffix(".weight")))


def untie(model: PreTrainedModel) -> None:
    """Take quantized weights out of transformers' ties, which it would look for as parameters.

    The config says untied only if the two sides no longer share their weight.
    """
    left = dict(model.named_parameters(remove_duplicate=False))
    ties = model.all_tied_weights_keys
    gone = {
        target: source for target, source in ties.items() if not {target, source} <= left.keys()
    }
    if not gone:
        return
    for target, source in gone.items():
        del ties[target]
        if _method_of(model, target) is not _method_of(model, source):
            model.config.tie_word_embeddings = False
    for module in model.modules():  # `tie_weights` starts again from these
        if isinstance(module, PreTrainedModel):
            module._tied_weights_keys = dict(ties) if module is model else None


def _method_of(model: PreTrainedModel, weight: str) -> object:
    return getattr(model.get_submodule(weight.rpartition(".")[0]), "quant_method", None)
