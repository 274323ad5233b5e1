"""The torch backend: finding layers, turning them into quantized ones, and calling them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.backend import Backend, BufferSpecs, Multiplier, Slot, TimedLayer
from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError
from qregistry.layers.operands import check_bias, check_buffers, check_experts, wrong_width
from qregistry.naming.families import PLAIN_CLASSES, TRANSPOSED_CLASSES
from qregistry.naming.names import classify
from qregistry.numerics.scheme import Scheme

from . import fold_state, modes, ops
from .direct import multiply_directly
from .distributed import Distributed
from .experts import FloatStack, expert_inputs, is_transposed, stack_slots
from .gradients import backpropagate
from .layers import QuantEmbedding, Quantized, QuantLinear, QuantStack
from .memory import has_memory, settle
from .offloading import keep_offloaded, offloading_hook, upload
from .reverting import revert
from .runtime import TorchRuntime, from_array
from .scaled_embedding import QuantScaledEmbedding, is_scaled_embedding, keep_scale


def _is_transposed_linear(layer: nn.Module) -> bool:
    return type(layer).__name__ in TRANSPOSED_CLASSES and hasattr(layer, "nf")


def _is_plain(layer: nn.Module) -> bool:
    """Whether its forward pass only multiplies by its own weight, or looks rows up in it."""
    if "weight" not in layer._parameters or getattr(layer, "max_norm", None):
        return False
    inherited = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward)
    is_known = type(layer).__name__ in (*PLAIN_CLASSES, *TRANSPOSED_CLASSES)
    return inherited or is_known or is_scaled_embedding(layer)


class TorchBackend(TorchRuntime, Distributed, Backend):
    name = "torch"
    library = "transformers"
    expert_inputs = staticmethod(expert_inputs)
    has_memory = staticmethod(has_memory)
    inference = staticmethod(modes.inference)
    full_precision = staticmethod(modes.full_precision)
    revert = staticmethod(revert)
    backpropagate = staticmethod(backpropagate)

    def linear(
        self, weight: Array, bias: Array | None = None, like: Tensor | None = None
    ) -> nn.Linear:
        like = torch.empty(0) if like is None else like
        layer = nn.Linear(*weight.shape[::-1], bias=bias is not None, device="meta")
        layer.to(like.dtype).to_empty(device=like.device)
        self.write(layer.weight, weight)
        if bias is not None:
            self.write(layer.bias, bias)
        return layer

    def slot(self, layer: nn.Module, name: str) -> Slot | None:
        if isinstance(layer, Quantized):
            return None
        if isinstance(layer, FloatStack):
            count, n, k = layer.weight.shape
            return Slot(name, classify(name, "expert"), (n, k), lambda: layer, count)
        if not (isinstance(layer, nn.Linear | nn.Embedding) or _is_transposed_linear(layer)):
            return None
        weight = self.float_weight(layer)
        if weight.dim() != 2 or not weight.numel():
            return None
        embedding = isinstance(layer, nn.Embedding)
        return Slot.dense(layer, name, tuple(weight.shape), embedding, _is_plain(layer))

    def slots(self, model: nn.Module) -> Iterator[Slot]:
        modules = list(self.modules(model))
        embeddings = [each for _, each in modules if isinstance(each, nn.Embedding)]
        tables = [each._parameters.get("weight") for each in embeddings]
        for name, module in modules:
            if slot := self.slot(module, name):
                weight = module._parameters.get("weight")
                is_tied = weight is not None and any(weight is table for table in tables)
                yield replace(slot, kind="head") if is_tied and slot.kind == "linear" else slot
            else:
                yield from stack_slots(module, name)

    def modules(self, model: nn.Module) -> Iterator[tuple[str, Any]]:
        if not isinstance(model, nn.Module):
            raise QuantizationError(f"a torch Module is expected, not a {type(model).__name__}")
        return model.named_modules()

    def float_weight(self, layer: nn.Module, expert: int | None = None) -> Tensor:
        weight = layer.weight if expert is None else layer.weight[expert]
        return weight.T if _is_transposed_linear(layer) else weight

    def state(self, model: nn.Module) -> Mapping[str, Tensor]:
        return model.state_dict(keep_vars=True)

    def is_transposed(self, layer: nn.Module) -> bool:
        return hasattr(layer, "nf") or is_transposed(layer)

    def allocate(self, layer: nn.Module, buffers: BufferSpecs) -> None:
        like = layer._parameters.get("weight")
        like = list(layer._buffers.values())[-1] if like is None else like
        layer._buffers.clear()
        for name, (shape, dtype) in buffers.items():
            layer._buffers[name] = like.new_zeros(shape, dtype=dtype and getattr(torch, dtype))
        keep_offloaded(layer)

    def share_buffers(self, layer: nn.Module, source: nn.Module) -> None:
        if not hasattr(layer, "_hf_hook"):
            layer._buffers = source._buffers
            return
        device = layer.weight.device  # accelerate has placed each by itself
        layer._buffers = {name: tensor.to(device) for name, tensor in source._buffers.items()}

    def write(self, tensor: Tensor, array: Array) -> None:
        if tensor.is_meta:
            raise QuantizationError(
                "the model is on the meta device; call to_empty(device=...) first"
            )
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(from_array(array))
        settle(tensor)

    def resize(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            tensor.data = tensor.new_empty(shape)

    def drop_weight(self, layer: nn.Module) -> None:
        if _is_transposed_linear(layer):
            layer.in_features, layer.out_features = layer.weight.shape
        del layer._parameters["weight"]

    def adopt(self, layer: nn.Module, method: object) -> None:
        kinds = {FloatStack: QuantStack, nn.Embedding: QuantEmbedding}
        if is_scaled_embedding(layer):
            kinds[nn.Embedding] = QuantScaledEmbedding
            keep_scale(layer)
        layer.quant_method = method
        vars(layer).setdefault("float_class", type(layer))
        matching = (new for old, new in kinds.items() if isinstance(layer, old))
        layer.__class__ = next(matching, QuantLinear)
        if hasattr(layer, "_old_forward"):  # accelerate's hooks hold the method that they wrap
            layer._old_forward = type(layer).forward.__get__(layer)

    def buffers(self, layer: nn.Module) -> Mapping[str, Tensor]:
        return layer._buffers

    def parameters(self, layer: nn.Module) -> Mapping[str, Tensor]:
        return {name: each for name, each in layer._parameters.items() if each is not None}

    def bias(self, layer: nn.Module) -> Tensor | None:
        parameters = layer._parameters  # quicker, but a bias may be parametrized or a plain tensor
        return parameters["bias"] if "bias" in parameters else getattr(layer, "bias", None)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def trainable_linear(self) -> Callable[..., Tensor]:
        from .training import linear

        return linear

    def bypassed_layers(self, model: nn.Module) -> list[nn.Module]:
        from .training import bypassed

        return bypassed(model)

    def has_gpu(self) -> bool:
        return torch.cuda.is_available()

    def gpu_name(self, like: Tensor) -> str:
        return torch.cuda.get_device_name(like.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def capture(self, calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
        from .bench import capture

        return capture(calls)

    def peers(self, weight: Array, scheme: Scheme, like: Tensor) -> Iterable[TimedLayer]:
        from .bench import cpu_peers, gpu_peers

        return cpu_peers(weight, scheme) if like.is_cpu else gpu_peers(weight, scheme, like.dtype)

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def on_device(self, device: Any) -> Tensor:
        try:
            return torch.zeros(1, dtype=torch.float32, device=device)
        except (RuntimeError, AssertionError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise QuantizationError(f"the device {device} cannot be used: {reason:.200}") from error

    def move(self, thing: Any, like: Tensor) -> Any:
        return thing.to(like.device)

    def buffers_for(self, layer: nn.Module, x: Tensor) -> Mapping[str, Tensor]:
        return upload(layer, x.device) if "_hf_hook" in layer.__dict__ else layer._buffers

    def multiply(
        self,
        packing: Multiplier,
        buffers: Mapping[str, Tensor],
        x: Tensor,
        bias: Tensor | None,
        experts: Tensor | None,
        activations: str,
    ) -> Tensor:
        if experts is None:
            y = multiply_directly(self, packing, buffers, x, bias, activations)
            if y is not None:
                return y
        layout = packing.layout
        shape = x.shape
        device = x.device
        if not shape or shape[-1] != layout.k:
            raise wrong_width(layout, x)
        if (codes := buffers.get("codes")) is None:
            check_buffers(layout, buffers, self)
        elif codes.device != device:
            raise QuantizationError(f"the input is on {device}, but the layer is on {codes.device}")
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
            x = x.to(torch.get_autocast_dtype(device.type))
        rows = x if len(shape) == 2 else x.reshape(-1, layout.k)
        if experts is not None or layout.experts:
            check_experts(layout, experts, rows.shape[0])
        if experts is not None:
            experts = experts.to(device, torch.int32).contiguous()
        by_operator = (
            torch.compiler.is_compiling()
            or (
                torch.is_grad_enabled()
                and (x.requires_grad or (bias is not None and bias.requires_grad))
            )
            or type(x) is not Tensor
            or x.is_meta
            or not x.numel()
            or torch._C._get_tracing_state()
        )
        if bias is not None:
            if not by_operator:  # which checks for itself, when its tensors are real
                check_bias(layout, bias, self)
            if bias.dtype != x.dtype or bias.device != device:
                bias = bias.to(device, x.dtype)
            bias = bias.contiguous()
        if by_operator:
            packed = [buffers[name] for name in packing.buffer_names]
            y = ops.linear(rows, packed, bias, experts, packing.spec, activations)
        else:
            check_buffers(layout, buffers, self)
            key = x.dtype, device
            y = packing.run(rows.contiguous(), buffers, bias, experts, activations, key)
        return y if len(shape) == 2 or experts is not None else y.view(*shape[:-1], layout.n)

    def anchor(self, layer: nn.Module) -> Tensor:
        hook = offloading_hook(layer)
        return torch.empty(0, device=hook.execution_device) if hook else layer._buffers["codes"]

    def assert_in_range(self, ids: Tensor, count: int) -> None:
        inside = ((ids >= 0) & (ids < count)).all()
        torch._assert_async(inside, f"an embedding of {count} rows got an id outside that range")

    def finish(self, model: nn.Module) -> None:
        fold_state.track(model)


BACKEND = TorchBackend()
