"""diffusers as a model library."""

import json
from typing import Any

import diffusers
import torch
from diffusers import DiffusionPipeline, ModelMixin

from qregistry.loading import Plan
from qregistry.loading.library import PipelineLibrary
from qregistry_torch import skeleton

from . import denoising, loading, pipelines


class Diffusers(PipelineLibrary):
    name = "diffusers"
    backend = "torch"
    model_class = ModelMixin

    denoisers = staticmethod(pipelines.denoisers)
    follow_steps = staticmethod(denoising.follow)
    calibration = staticmethod(pipelines.calibration)
    load_folder = staticmethod(loading.load)
    save_pipeline = staticmethod(pipelines.save)

    def is_pipeline(self, model: object) -> bool:
        return isinstance(model, DiffusionPipeline)

    def missing_tensors(self, plan: Plan) -> list[str] | None:
        settings = skeleton.float_settings(plan.checkpoint.config)
        try:
            with torch.device("meta"):
                model = getattr(diffusers, settings["_class_name"]).from_config(settings)
        except Exception:  # an unknown class, or a config for another release: the headers must do
            return None
        return skeleton.unfilled(model, plan, skeleton.stored_names(plan))

    def settings(self, model: ModelMixin) -> dict[str, Any]:
        settings = json.loads(model.to_json_string())
        settings.pop("_name_or_path", None)
        return settings


LIBRARY = Diffusers()
