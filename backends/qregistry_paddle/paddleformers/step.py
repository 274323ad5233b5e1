"""paddleformers' part in the fused step."""

from collections.abc import Callable, Collection, Mapping

import paddle
from paddle import Tensor, nn
from paddle.device.cuda import graphs
from paddleformers.generation import GenerationMixin
from paddleformers.nn.lm_head import LMHead
from paddleformers.transformers.model_utils import PretrainedModel

from qregistry.decoding.library import StepLibrary, require
from qregistry.kernels.decoding.step import Launch
from qregistry.layers.projections import Projections
from qregistry.naming.names import canonical
from qregistry_paddle.backend import BACKEND, QuantHead
from qregistry_paddle.experts import ExpertLinear, QuantStack
from qregistry_paddle.layers import QuantEmbedding, QuantLinear

from .loading import head_forward

UNSET = "sequence_parallel", "use_fused_head_and_loss_fn", "use_sparse_head_and_loss_fn"


class PaddleProjections(Projections):
    backend = BACKEND
    float_layers = nn.Linear, LMHead
    packed_layers = QuantLinear, QuantHead, QuantStack

    @staticmethod
    def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        y = paddle.matmul(x, weight, transpose_y=not transposed)
        return y if bias is None else y + bias

    def children(self, module: nn.Layer) -> Mapping[str, nn.Layer]:
        return module._sub_layers

    def stacks(self, experts: nn.Layer) -> tuple[nn.Layer, dict[str, nn.Layer]]:
        if not isinstance(experts, nn.LayerList):
            return experts, {}
        return experts[0], {
            canonical(name): member.source[0]
            for name, member in experts[0].named_children()
            if isinstance(member, ExpertLinear) and member.bias is None
        }

    def is_transposed(self, layer: nn.Layer) -> bool:
        return isinstance(layer, nn.Linear)


class PaddleFormersStep(StepLibrary):
    name = "paddleformers"
    projections = PaddleProjections()
    packed_tables = (QuantEmbedding,)
    shared_code = (
        "paddleformers.nn.mlp",
        "paddleformers.nn.norm",
        "paddleformers.nn.moe.moe_allgather_layer",
        "paddleformers.nn.moe.topk_gate",
    )
    qkv_by_key_head = True

    def require_plain_generation(self, model: PretrainedModel) -> None:
        for name in ("generate", "adjust_logits_during_generation"):
            usual = getattr(getattr(model, name), "__func__", None) is getattr(
                GenerationMixin, name
            )
            require(usual, f"it has a `{name}` of its own")
        for key in UNSET:
            require(not model.config.get(key, False), f"its config sets {key}")
        require(model.config.tensor_model_parallel_size <= 1, "it is split among processes")
        require(not paddle.is_autocast_enabled(), "autocast is on")

    def hooks(self, module: nn.Layer) -> Collection[Callable]:
        return *module._forward_pre_hooks.values(), *module._forward_post_hooks.values()

    def is_harmless(self, forward: Callable, module: nn.Layer, model: PretrainedModel) -> bool:
        return getattr(forward, "function", None) is head_forward

    def is_dense(self, parameter: Tensor) -> bool:
        return parameter.is_dense()

    def capture(self, like: Tensor, launch: Launch) -> Launch:
        launch()
        graph = graphs.CUDAGraph(paddle.CUDAPlace(like.place.gpu_device_id()))
        graph.capture_begin()
        try:
            launch()
        finally:
            graph.capture_end()
        return graph.replay


STEP = PaddleFormersStep()
