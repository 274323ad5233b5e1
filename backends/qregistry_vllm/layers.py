"""vLLM's quantization methods, for dense layers and for experts.

vLLM hands a parameter's loader each weight whole. Ours quantize it whole and keep this rank's
part, so the number of ranks changes no value. The parameters themselves stay empty.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEConfig
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

import qregistry as qr

from .loading import Placeholder
from .projection import Context, Projection, Schemes, Share


class LinearMethod(LinearMethodBase):
    def __init__(self, context: Context, name: str, schemes: Schemes) -> None:
        self.context = context
        self.name = name
        self.schemes = schemes

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Callable,
    ) -> None:
        height = sum(output_partition_sizes)
        ranks = input_size // input_size_per_partition
        share = Share(height, input_size_per_partition, layer.tp_rank % ranks, ranks)
        self.projection = Projection(self.context, self.name, self.schemes, share)
        # vLLM keeps loaders in a table that a strong reference would never let the layer leave.
        self.float_loader = weakref.WeakMethod(extra_weight_attrs["weight_loader"])
        layer.weight = _empty_parameter(params_dtype, self.load, height)
        # Some models reorder a weight's rows only if its parameter says which axis has them.
        set_weight_attrs(layer.weight, {"output_dim": 0, "input_dim": 1})

    def load(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: object = None) -> None:
        """vLLM's own loader divides the numbers of the rows, as it would a bias."""
        rows = torch.full((self.projection.share.height,), -1, dtype=torch.int32, device="cpu")
        rows.output_dim = 0
        shard = () if loaded_shard_id is None else (loaded_shard_id,)
        float_loader = self.float_loader()
        assert float_loader is not None
        float_loader(rows, _rows_of(loaded_weight), *shard)
        if not param.is_meta:  # else vLLM is only counting what gets copied
            (filled,) = torch.where(rows >= 0)
            self.projection.add(loaded_weight, rows[filled], int(filled[0]))

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # a tied head that a rule names gets a quantized copy of the table

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self.projection.check_complete()

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.projection(x, bias)


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, context: Context, name: str, schemes: Schemes) -> None:
        super().__init__(moe)
        if floats := [module for module, scheme in schemes.items() if not scheme]:
            raise qr.QuantizationError(
                f"{floats[0]} is float, but vLLM needs all of a layer's experts quantized, or none"
            )
        self.context = context
        self.name = name
        self.schemes = schemes
        self.activation = ApplyMoEActivationConfig.from_configs(moe, FUSED_MOE_UNQUANTIZED_CONFIG)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: object
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: object,
    ) -> None:
        self.placement = layer.expert_map_manager
        down = {name: s for name, s in self.schemes.items() if qr.Layer(name).leaf == "down_proj"}
        up = {name: scheme for name, scheme in self.schemes.items() if name not in down}
        inner = intermediate_size_per_partition
        up_share = Share(self.moe.w13_num_shards * inner, hidden_size, experts=num_experts)
        down_share = Share(hidden_size, inner, self.moe.tp_rank, self.moe.tp_size, num_experts)
        self.up = Projection(self.context, f"{self.name}.up", up, up_share)
        self.down = Projection(self.context, f"{self.name}.down", down, down_share)
        for stem, height in (("w13", up_share.height), ("w2", down_share.height)):
            weight = _empty_parameter(params_dtype, self.load, num_experts * height)
            layer.register_parameter(f"{stem}_weight", weight)
            if self.moe.has_bias:
                bias = nn.Parameter(torch.zeros(num_experts, height, dtype=params_dtype), False)
                set_weight_attrs(bias, extra_weight_attrs)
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
        rows = _rows_of(loaded_weight)
        is_down = shard_id.endswith("w2")
        if not is_down:
            rows = rows.chunk(self.moe.tp_size)[self.moe.tp_rank]
        if param.is_meta:  # vLLM is only counting what gets copied
            torch.empty_like(rows).copy_(rows)
            return True
        start = len(rows) if shard_id == "w3" else 0
        projection = self.down if is_down else self.up
        projection.add(loaded_weight, rows, start, expert)
        return True

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.up.check_complete()
        self.down.check_complete()

    def apply(
        self,
        layer: RoutedExperts,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """This rank's share of the sum. Nothing in it waits for the device."""
        experts = topk_ids.reshape(-1)
        if layer.expert_map is not None:  # those of other ranks become -1, and give zeros
            experts = layer.expert_map[experts]
        if layer.apply_router_weight_on_input:  # vLLM allows it for one expert to a token
            x = x * topk_weights.to(x.dtype)
        has_bias = self.moe.has_bias
        up = self.up(x, layer.w13_bias if has_bias else None, experts)
        hidden = up.new_empty(len(up), self.down.share.width)
        apply_moe_activation(layer.activation, hidden, up, activation_config=self.activation)
        # The ranks' results are summed, so only one adds this bias.
        bias = layer.w2_bias if has_bias and not self.moe.tp_rank else None
        each = self.down(hidden, bias, experts).unflatten(0, topk_ids.shape)
        if not layer.apply_router_weight_on_input:
            each = each * topk_weights[..., None]
        return each.sum(1).to(x.dtype)


def _empty_parameter(dtype: torch.dtype, loader: Callable, rows: int) -> nn.Parameter:
    """On reloading, vLLM holds back a layer's tensors until it has counted `rows`."""
    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": loader, "weight_loader_numel": rows})
    return parameter


def _rows_of(loaded: Tensor) -> Tensor:
    if isinstance(loaded, Placeholder):
        return loaded.rows()
    return torch.arange(len(loaded), dtype=torch.int32, device="cpu")
