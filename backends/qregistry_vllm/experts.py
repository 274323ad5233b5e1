"""vLLM's quantization method for experts, and the kernel to which vLLM attaches their adapters."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, MoEActivation, RoutedExperts
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, biased_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe_modular_method import FusedMoEModularMethod
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.utils import set_weight_attrs

import qregistry as qr

from .loading import rows_of
from .projection import Projection, Schemes

if TYPE_CHECKING:
    from .model import Model

# What vLLM's first LoRA kernel gives its second.
_ROUTES = (
    "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
)  # fmt: skip


class ExpertsMethod(FusedMoEMethodBase):
    apply = FusedMoEModularMethod.apply  # which calls `moe_kernel`
    moe_kernel: FusedMoEKernel | None

    def __init__(self, layer: RoutedExperts, model: "Model", name: str, schemes: Schemes) -> None:
        super().__init__(layer.moe_config)
        if floats := [module for module, scheme in schemes.items() if not scheme]:
            raise qr.QuantizationError(
                f"{floats[0]} is float, but vLLM needs all of a layer's experts quantized, or none"
            )
        moe = layer.moe_config
        down = {key: scheme for key, scheme in schemes.items() if qr.Layer(key).leaf == "down_proj"}
        up = {key: scheme for key, scheme in schemes.items() if key not in down}
        inner, outer = moe.intermediate_size_per_partition, moe.hidden_dim
        count = moe.num_local_experts
        self.up = Projection(
            model, f"{name}.up", up, moe.w13_num_shards * inner, outer, 0, 1, count
        )
        self.down = Projection(
            model, f"{name}.down", down, outer, inner, moe.tp_rank, moe.tp_size, count
        )

    def maybe_roundup_sizes(self, hidden_size: int, inner_size: int, *_: object) -> tuple[int, int]:
        return hidden_size, inner_size

    def create_weights(self, layer: RoutedExperts, **attributes: object) -> None:
        self.placement = layer.expert_map_manager
        for stem, projection in (("w13", self.up), ("w2", self.down)):
            weight = projection.parameter(self.load)
            layer.register_parameter(f"{stem}_weight", weight)
            if self.moe.has_bias:
                bias = nn.Parameter(weight.new_zeros(weight.shape[:2]), requires_grad=False)
                set_weight_attrs(bias, {"weight_loader": attributes["weight_loader"]})
                layer.register_parameter(f"{stem}_bias", bias)

    def load(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Shard `w1` is the gate, `w3` the up projection, `w2` the down one, and `w13` both."""
        expert = self.placement.map_global_to_local(expert_id)
        if expert < 0:
            return False
        rows = rows_of(loaded_weight)
        projection = self.down if shard_id.endswith("w2") else self.up
        if projection is self.up:
            rows = rows.chunk(self.moe.tp_size)[self.moe.tp_rank]
        if param.is_meta:  # vLLM is only counting what gets copied
            torch.empty_like(rows).copy_(rows)
        else:
            projection.add(loaded_weight, rows, len(rows) if shard_id == "w3" else 0, expert)
        return True

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """The ranks' results are summed, so only one adds the second bias."""
        second = None if self.moe.tp_rank else getattr(layer, "w2_bias", None)
        return biased_moe_quant_config(getattr(layer, "w13_bias", None), second)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.up.check_complete()
        self.down.check_complete()
        if self.moe_kernel is None:  # it outlasts reloading, as the buffers do
            config = self.get_fused_moe_quant_config(layer)
            dispatcher = maybe_make_prepare_finalize(self.moe, config, allow_new_interface=True)
            self.moe_kernel = FusedMoEKernel(dispatcher, Experts(self, config))


class Experts(TritonExperts):
    """vLLM's own experts, with their activations and LoRA kernels, around our matmuls."""

    def __init__(self, method: ExpertsMethod, config: FusedMoEQuantConfig) -> None:
        super().__init__(method.moe, config)
        self.up = method.up
        self.down = method.down

    def workspace_shapes(self, tokens: int, *_: object) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, self.down.height)  # only the output

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: object,
    ) -> None:
        """This rank's share of the sum. Nothing in it waits for the device."""
        tokens, top_k = topk_ids.shape
        # The experts of other ranks become -1, and give zeros.
        experts = (topk_ids if expert_map is None else expert_map[topk_ids]).reshape(-1)
        up = self.up(hidden_states, self.w1_bias, experts)
        if lora := self._lora_context:
            if type(lora.punica_wrapper).add_lora_w13 is PunicaWrapperBase.add_lora_w13:
                raise qr.QuantizationError(
                    "vLLM has no LoRA kernel for experts on this device; name the other layers in "
                    "--lora-target-modules"
                )
            common = {"w1": w1, "w2": w2, "num_tokens": tokens, "top_k_num": top_k}
            common["topk_weights"] = torch.ones_like(topk_weights)  # they are applied last
            routes = self.apply_w13_lora(
                lora, y=up, x=hidden_states, topk_ids=topk_ids, expert_map=expert_map, **common
            )
        hidden = up.new_empty(len(up), self.down.width)
        self.activation(activation, hidden, up)
        each = self.down(hidden, self.w2_bias, experts).unflatten(0, (tokens, top_k))
        if lora:
            named = dict(zip(_ROUTES, routes, strict=True))
            self.apply_w2_lora(lora, y=each, x=hidden, **named, **common)
        if not apply_router_weight_on_input:
            each = each * topk_weights[..., None]
        output.copy_(each.sum(1))
