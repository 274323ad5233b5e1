"""transformers' part in the fused step."""

import threading
from collections.abc import Callable, Collection
from functools import cache

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from qregistry.decoding.library import StepLibrary, require
from qregistry.kernels.decoding.step import Launch
from qregistry_torch_core import experts
from qregistry_torch_core.fusion import PROJECTIONS
from qregistry_torch_core.layers import QuantEmbedding
from qregistry_torch_core.scaled_embedding import QuantScaledEmbedding

ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
IDLE_HOOKS = "transformers.utils.output_capturing"  # left behind by `output_hidden_states`

_capturing = threading.Lock()


class TransformersStep(StepLibrary):
    name = "transformers"
    projections = PROJECTIONS
    packed_tables = QuantEmbedding, QuantScaledEmbedding

    def require_plain_generation(self, model: PreTrainedModel) -> None:
        settings = model.generation_config
        usual = getattr(model.generate, "__func__", None) is transformers.GenerationMixin.generate
        require(usual, "it has a `generate` of its own")
        kept = settings.cache_implementation
        require(kept in (None, "dynamic", "static", "hybrid"), f"its cache is {kept!r}")
        attention = model.config.get_text_config()._attn_implementation
        require(attention in ATTENTIONS, f"its attention is {attention!r}")
        for key in ("penalty_alpha", "dola_layers"):
            require(not getattr(settings, key, None), f"its generation config sets {key}")
        everywhere = (
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
        )
        require(not any(everywhere), "it has hooks")
        require(not torch._C._is_any_autocast_enabled(), "autocast is on")

    def hooks(self, module: nn.Module) -> Collection[Callable]:
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        return [hook for hook in hooks if getattr(hook, "__module__", None) != IDLE_HOOKS]

    def is_harmless(self, forward: Callable, module: nn.Module, model: PreTrainedModel) -> bool:
        """Ours for quantized experts, or a kernel from the Hub."""
        if getattr(forward, "function", None) is experts.forward:
            return True
        kernelized = hasattr(module, "_kernel_repo") or getattr(model, "use_kernels", False)
        is_bound = getattr(forward, "__self__", None) is module
        return is_bound and kernelized and hasattr(module, "kernel_layer_name")

    def is_dense(self, parameter: Tensor) -> bool:
        return type(parameter) is nn.Parameter

    def capture(self, like: Tensor, launch: Launch) -> Launch:
        """The first run compiles and sets up all that the stream needs."""
        try:
            graph = torch.cuda.CUDAGraph()
            with _capturing, torch.cuda.device(like.device):
                current, aside = torch.cuda.current_stream(), _capture_stream(like.device)
                aside.wait_stream(current)
                with torch.cuda.stream(aside):
                    launch()
                    current.wait_stream(aside)
                    with torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
                        launch()
        except Exception:  # the step may still be running, on the other stream
            torch.cuda.synchronize(like.device)
            raise
        return graph.replay

    def fetch(self, token: Tensor) -> Callable[[], int]:
        arrived = torch.empty(1, 1, dtype=torch.int64, device="cpu", pin_memory=True)
        arrived.copy_(token, non_blocking=True)
        copied = torch.cuda.current_stream(token.device).record_event()

        def wait() -> int:
            copied.synchronize()
            return int(arrived)

        return wait


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


STEP = TransformersStep()
