"""The config that vLLM holds. It imports the rest only once one of our names has been chosen."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

    from .model import Model

RELEASES = ("0.33",)
ANY_CHECKPOINT = "qregistry"  # the name that asks for no method
OPTIONS = "qregistry"  # the key in --hf-overrides


class Config(QuantizationConfig):
    """One class for all our names.

    Attributes:
        method: The value of `--quantization`.
        flag: That, with its options, as `qregistry.resolve` takes it.
    """

    method = ANY_CHECKPOINT

    def __init__(self) -> None:
        if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
            from qregistry import QuantizationError

            raise QuantizationError(
                f"--quantization {self.method} needs vLLM {' or '.join(RELEASES)}, and this is "
                f"{vllm.__version__}. Install that, or serve the output of `qregistry quantize`."
            )
        super().__init__()
        self.flag: str | Mapping[str, object] | None = None
        self.activations = "auto"

    def __reduce__(self) -> tuple[Callable[[], "Config"], tuple, dict[str, object]]:
        """Workers get it by pickle, which cannot find the class that was made for its name."""
        state = {key: value for key, value in vars(self).items() if key != "model"}
        return Config, (), state | {"method": self.method}

    def get_name(self) -> str:
        return self.method

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 70

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        return cls()  # qregistry reads the checkpoint's block for itself

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, object], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        """A checkpoint of any format is ours to read when we are named, and only then."""
        return cls.method if user_quant == cls.method else None

    def maybe_update_config(
        self,
        model_name: str,
        hf_config: "PreTrainedConfig | None" = None,
        revision: str | None = None,
    ) -> None:
        """Read and check the options, before any worker starts."""
        from .options import read_options

        method = None if self.method == ANY_CHECKPOINT else self.method
        self.flag, self.activations = read_options(method, getattr(hf_config, OPTIONS, None))

    @cached_property
    def model(self) -> "Model":
        from .model import Model

        return Model(self)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self.model.rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> "QuantizeMethodBase | None":
        return self.model.method_for(layer, prefix)

    def get_checkpoint_weight_mapper(self) -> "WeightsMapper":
        return self.model.mapper()
