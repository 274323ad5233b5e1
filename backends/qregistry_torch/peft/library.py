"""PEFT as a model library. It builds no models, but wraps those of the others."""

from collections.abc import Callable

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from qregistry.loading.library import ModelLibrary

from . import layers, merging


class Peft(ModelLibrary):
    name = "peft"
    backend = "torch"
    model_class = PeftModel

    finish = staticmethod(layers.fit)
    without_adapters = staticmethod(layers.detached)
    merge_adapters = staticmethod(merging.merge_and_unload)

    def adapter_saver(self, model: PeftModel) -> Callable[..., None]:
        return model.save_pretrained

    def is_adapter(self, module: nn.Module) -> bool:
        return isinstance(module, BaseTunerLayer)


LIBRARY = Peft()
