"""qregistry inside transformers' `from_pretrained`.

transformers builds the model, places it and loads the float tensors. The quantized layers are
hidden from it as non-persistent buffers, and are filled afterwards from our own readers.
"""

import re
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qregistry.api.models import finish_loading
from qregistry.backend import get_backend
from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint import Checkpoint
from qregistry.config.flags import Spec, read_flag
from qregistry.config.resolution import resolve
from qregistry.kernels import check_activations
from qregistry.loading import Loader, Plan
from qregistry.naming.names import without_numbers

from .naming import Naming


class QRegistryConfig(QuantizationConfigMixin):
    """`from_pretrained`'s `quantization_config`. Arguments are as for `qregistry.load`."""

    loader: Loader | None = None  # set by `qregistry.load`, which has made the plan already

    def __init__(self, quantization: Spec = None, activations: str = "auto", **stored: Any) -> None:
        check_activations(activations)
        self.quant_method = "qregistry"
        self.flag = None if stored else read_flag(quantization)
        self.activations = activations

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **_: Any) -> "QRegistryConfig":
        return cls()  # the plan reads a stored block from the folder

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "flag": self.flag and self.flag.block}

    def __deepcopy__(self, memo: dict) -> "QRegistryConfig":
        return self


class QRegistryQuantizer(HfQuantizer):
    quantization_config: QRegistryConfig
    is_trainable = is_compileable = True
    loader: Loader | None = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False  # qregistry's own writer takes over `save_pretrained`

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        config = self.quantization_config
        self.ours, self.loader, config.loader = bool(config.loader), config.loader, None
        if self.loader is None:
            checkpoint = _checkpoint(model, checkpoint_files)
            plan = Plan(checkpoint, resolve(config.flag, checkpoint))
            self.loader = Loader(plan, get_backend("torch"), config.activations)
        ours = {file.name for file in self.loader.plan.checkpoint.weight_files}
        has_tensors = bool(self.loader.plan.checkpoint.tensors)
        if has_tensors and {Path(file).name for file in checkpoint_files or ()} != ours:
            raise QuantizationError(
                f"qregistry reads {abbreviate(sorted(ours), 1)}, and transformers was told to read "
                "other files; leave out variant and use_safetensors"
            )
        self.orphans = _prepare(model, self.loader)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        loader, self.loader = self.loader, None
        assert loader is not None
        for target in loader.targets:
            target.layer._non_persistent_buffers_set.clear()
        loader.fill()
        for name, source in self.orphans.items():
            entry = loader.planned(source)[0]
            values = entry.weight().effective() if entry.format else entry.module.read_weight()
            loader.backend.write(model.get_parameter(name), values)
        if not self.ours:
            finish_loading(model, loader)


def _checkpoint(model: Any, files: list[str] | None) -> Checkpoint:
    if not files:
        return Checkpoint({})
    folder = Path(files[0]).parent
    if (folder / "config.json").exists():
        return Checkpoint.of(folder)
    return Checkpoint(model.config.to_dict() | {"quantization_config": None}, folder)


def _prepare(model: Any, loader: Loader) -> dict[str, str]:
    """Returns the float weights that were tied to a layer that is now quantized, and that layer."""
    naming = Naming(model, loader.plan)
    loader.match(model, naming.rename)
    stray = [entry.name for entry in loader.unplaced() if entry.format]
    if needed := [name for name in stray if naming.is_needed(name)]:
        raise QuantizationError(
            f"{abbreviate(needed)} is stored quantized, but {type(model).__name__} holds it in a "
            "form that cannot be; convert the checkpoint with --format float"
        )
    loader.prepare()
    kept_wide = [
        re.compile(p.replace("*", ".*")) for p in model._get_dtype_plan(model.config.dtype)
    ]
    for target in loader.targets:
        layer = target.layer
        layer._non_persistent_buffers_set.update(layer._buffers)
        if any(pattern.search(f"{target.slot.name}.weight") for pattern in kept_wide):
            layer.to(torch.float32)
    quantized = {f"{target.slot.name}.weight" for target in loader.targets}
    orphans = {
        name: source.removesuffix(".weight")
        for name, source in model.all_tied_weights_keys.items()
        if source in quantized and name not in quantized
    }
    model._keys_to_ignore_on_load_missing = {
        *(model._keys_to_ignore_on_load_missing or ()),
        *orphans,
    }
    untie(model)
    # These tensors are ours to read, so transformers need not report them.
    names = {without_numbers(name) for name in loader.taken()} | {
        without_numbers(t.slot.name) for t in loader.targets
    }
    patterns = {re.escape(name).replace(r"\*", r"\d+") for name in names}
    patterns |= {r"\.experts\.", r"\.(k|v|kv)_(scale|zero_point)$", r"\.cache[kv]_matmul\."}
    patterns.add(r"\.[kv]_proj\.output_scale$")
    patterns.add(r"\.(act|act_fn|activation_fn|gelu_impl)\.scales$")
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, *patterns}
    return orphans


def untie(model: Any) -> None:
    """Forget the ties of weights that are now quantized; the other side keeps its values."""
    left = dict(model.named_parameters(remove_duplicate=False))
    ties = model.all_tied_weights_keys
    for target, source in list(ties.items()):
        if target not in left or source not in left:
            del ties[target]
            model.config.tie_word_embeddings = False
