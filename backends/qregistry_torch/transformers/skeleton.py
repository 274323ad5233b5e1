"""A checkpoint's model on the meta device, to learn which tensors it needs."""

import re
from collections.abc import Mapping
from importlib.util import find_spec

import torch

from qregistry.loading import Plan
from qregistry.loading.mapping import Sources


def missing_tensors(plan: Plan) -> list[str] | None:
    """None if no installed library can build the model. The checkpoint's own code never runs."""
    stored = {
        f"{name}.{suffix}" for name, module in plan.modules.items() for suffix in module.tensors
    }
    stored |= plan.checkpoint.tensors.keys() | {f"{name}.weight" for name in plan.entries}
    # A stack of quantized experts lies under other names, such as `down_proj_blocks`.
    quantized = [name for name, entry in plan.entries.items() if entry.format]
    stored |= {re.sub(r"(?<=\bexperts)\.\d+", "", name) for name in quantized}
    model = _build(plan)
    if model is None:
        return None
    if not plan.checkpoint.is_diffusers:
        from .naming import Naming

        stored |= Naming(model, plan).filled_by(stored)
    state = model.state_dict(keep_vars=True)
    filled = {id(tensor) for name, tensor in state.items() if name in stored}  # ties need one name
    optional = ["pooler", *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    heights = {name.removesuffix(".weight"): len(t) for name, t in state.items() if t.ndim == 2}
    sources = Sources(plan.modules, heights=heights)

    def is_spelled_otherwise(name: str) -> bool:
        owner, _, suffix = name.rpartition(".")
        source = sources.find(owner)
        return source is not None and all(f"{part}.{suffix}" in stored for part in source.names)

    filled |= {id(tensor) for name, tensor in state.items() if is_spelled_otherwise(name)}
    missing = [name for name, tensor in state.items() if id(tensor) not in filled]
    return [name for name in missing if not any(re.search(each, name) for each in optional)]


def _build(plan: Plan) -> torch.nn.Module | None:
    checkpoint = plan.checkpoint
    settings = _without_quantization(checkpoint.config)
    names = settings.get("architectures") or [settings.get("_class_name")]
    library = "diffusers" if checkpoint.is_diffusers else "transformers"
    if not names[0] or plan.paddle_layout or settings.get("auto_map") or not find_spec(library):
        return None
    try:
        if checkpoint.is_diffusers:
            import diffusers

            with torch.device("meta"):
                return getattr(diffusers, names[0]).from_config(settings)
        import transformers

        from . import hub_kernels

        cls = getattr(transformers, names[0].replace("4_5_For", "4_5For"))
        config = cls.config_class.from_dict(settings)
        hub_kernels.drop_stored_choices(config, {})
        with torch.device("meta"), hub_kernels.only_as_requested({}):
            model = cls._from_config(config)
        model.tie_weights()
        return model
    except Exception:  # an unknown class, or a config for another release: the headers must do
        return None


def _without_quantization(settings: Mapping) -> dict:
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config"
    }
