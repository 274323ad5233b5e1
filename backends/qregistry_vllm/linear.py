"""vLLM's quantization method for dense layers."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from .loading import rows_of
from .projection import Projection


class LinearMethod(LinearMethodBase):
    def __init__(self, projection_of_size: Callable[..., Projection]) -> None:
        self.projection_of_size = projection_of_size

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *_: object,
        weight_loader: Callable,
        **__: object,
    ) -> None:
        ranks = input_size // input_size_per_partition
        self.projection = self.projection_of_size(
            sum(output_partition_sizes), input_size_per_partition, layer.tp_rank % ranks, ranks
        )
        # vLLM keeps loaders in a table that a strong reference would never let the layer leave.
        self.float_loader: Callable = weakref.WeakMethod(weight_loader)
        layer.weight = self.projection.parameter(self.load)
        # Some models reorder a weight's rows only if its parameter says which axis has them.
        set_weight_attrs(layer.weight, {"output_dim": 0, "input_dim": 1})

    def load(self, param: Tensor, loaded_weight: Tensor, loaded_shard_id: object = None) -> None:
        """vLLM's own loader divides the numbers of the rows, as it would a bias."""
        rows = torch.full((self.projection.height,), -1, dtype=torch.int32, device="cpu")
        rows.output_dim = 0
        shard = () if loaded_shard_id is None else (loaded_shard_id,)
        self.float_loader()(rows, rows_of(loaded_weight), *shard)
        if not param.is_meta:  # else vLLM is only counting what gets copied
            (filled,) = torch.where(rows >= 0)
            self.projection.add(loaded_weight, rows[filled], int(filled[0]))

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # vLLM holds the table in float, and the head gets it packed

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self.projection.check_complete()

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.projection(x, bias)
