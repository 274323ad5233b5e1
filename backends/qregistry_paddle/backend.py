"""The Paddle backend: finding layers, turning them into quantized ones, and calling them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from qregistry.backend import Backend, BufferSpecs, Multiplier, Slot
from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError
from qregistry.layers.operands import check_bias, check_buffers, check_experts, wrong_width
from qregistry.layers.packed import kernel_for_input
from qregistry.naming.names import classify

from . import modes, static
from .distributed import Distributed
from .experts import ExpertLinear, FloatStack, QuantStack, stack_slots
from .gradients import backpropagate
from .layers import QuantEmbedding, Quantized, QuantLinear
from .reverting import revert
from .runtime import PaddleRuntime

_reshape = paddle._C_ops.reshape  # half the host time of the public one


def _is_head(layer: nn.Layer) -> bool:
    """paddleformers' head: a linear layer whose weight is [out, in]."""
    return type(layer).__name__ == "LMHead" and "weight" in layer._parameters


def _converted(tensor: Tensor, place: paddle.base.core.Place, dtype: paddle.dtype) -> Tensor:
    """The tensor itself, if it is contiguous and has this place and type."""
    if not place._equals(tensor.place):
        tensor = tensor._copy_to(place, True)
    if tensor.dtype != dtype:
        tensor = tensor.astype(dtype)
    return tensor if tensor.is_contiguous() else tensor.contiguous()


@static.whole_layer
class QuantHead(QuantLinear):
    def forward(self, input: Tensor, *_: Any, **__: Any) -> Tensor:
        return super().forward(input)


class _Matmul(paddle.autograd.PyLayer):
    """Passes gradients to the input. It keeps only the packed weight for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Callable, gradient: Callable) -> Tensor:
        ctx.gradient = gradient
        ctx.rows = x.shape[0]
        return run(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        dx = ctx.gradient(dy.contiguous())
        if dx.shape[0] == ctx.rows:
            return dx
        return dx.reshape([ctx.rows, -1, dx.shape[1]]).astype("float32").sum(1).astype(dy.dtype)


class _BiasGradient(paddle.autograd.PyLayer):
    """The identity on a result that already includes its bias."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor) -> Tensor:
        ctx.needs_y = not y.stop_gradient
        ctx.dtype = bias.dtype
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        return dy if ctx.needs_y else None, dy.astype("float32").sum(0).astype(ctx.dtype)


class PaddleBackend(PaddleRuntime, Distributed, Backend):
    name = "paddle"
    cpu_floats = ("float32",)
    library = "paddleformers"
    inference = staticmethod(modes.inference)
    full_precision = staticmethod(modes.full_precision)
    revert = staticmethod(revert)
    backpropagate = staticmethod(backpropagate)

    def linear(
        self, weight: Array, bias: Array | None = None, like: Tensor | None = None
    ) -> nn.Linear:
        n, k = weight.shape
        layer = nn.Linear(k, n, nn.initializer.Constant(), False if bias is None else None)
        if like is not None:
            layer.to(like.place, like.dtype)
        self.write(layer.weight, weight.T)
        if bias is not None:
            self.write(layer.bias, bias)
        return layer

    def slot(self, layer: nn.Layer, name: str) -> Slot | None:
        if isinstance(layer, FloatStack):
            k, n = layer.members[0].weight.shape
            return Slot(name, classify(name, "expert"), (n, k), lambda: layer, len(layer.members))
        base = next((cls for cls in (nn.Linear, nn.Embedding) if isinstance(layer, cls)), None)
        if isinstance(layer, Quantized) or not (base or _is_head(layer)) or 0 in layer.weight.shape:
            return None
        n, k = layer.weight.shape[::-1] if base is nn.Linear else layer.weight.shape
        plain = base is None or type(layer).forward is base.forward
        return Slot.dense(layer, name, (n, k), base is nn.Embedding, plain)

    def slots(self, model: nn.Layer) -> Iterator[Slot]:
        stacked: set[str] = set()
        for name, layer in list(self.modules(model)):
            for stack in stack_slots(layer, name):
                stacked.update(member.name for member in stack.layers())
                yield stack
            if name not in stacked and (slot := self.slot(layer, name)):
                yield slot

    def modules(self, model: nn.Layer) -> Iterator[tuple[str, Any]]:
        if not isinstance(model, nn.Layer):
            raise QuantizationError(f"a Paddle Layer is expected, not a {type(model).__name__}")
        return model.named_sublayers(include_self=True)

    def float_weight(self, layer: nn.Layer, expert: int | None = None) -> Tensor:
        layer = layer if expert is None else layer.members[expert]
        return layer.weight.detach().T if self.is_transposed(layer) else layer.weight

    def state(self, model: nn.Layer) -> Mapping[str, Tensor]:
        return model.state_dict()

    def is_transposed(self, layer: nn.Layer) -> bool:
        kind = type(layer)
        if kind.__module__.startswith("paddleformers") and kind.__name__.endswith("Gate"):
            return True  # a router
        return isinstance(layer, nn.Linear | ExpertLinear) and not isinstance(layer, QuantHead)

    def allocate(self, layer: nn.Layer, buffers: BufferSpecs) -> None:
        holder = layer.members[0] if isinstance(layer, FloatStack) else layer
        like = holder._parameters.get("weight")
        like = list(layer._buffers.values())[-1] if like is None else like
        place = like.place if like._is_initialized() else paddle.framework._current_expected_place()
        layer._buffers.clear()
        for name, (shape, dtype) in buffers.items():
            kind = getattr(paddle, dtype) if dtype else like.dtype
            layer._buffers[name] = paddle._C_ops.full(list(shape), 0, kind, place)

    def share_buffers(self, layer: nn.Layer, source: nn.Layer) -> None:
        vars(layer)["_buffers"] = source._buffers

    def write(self, tensor: Tensor, array: Array) -> None:
        if tensor.place.is_cpu_place():
            self.array(tensor)[...] = array
        else:
            paddle.assign(self.tensor(array, tensor, self.dtype(tensor)), tensor)
            paddle.device.synchronize()

    def resize(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tuple(tensor.shape) != tuple(shape) or not tensor._is_initialized():  # under LazyGuard
            memory = paddle.empty(list(shape), tensor.dtype)
            tensor.get_tensor()._share_data_with(memory.get_tensor())

    def drop_weight(self, layer: nn.Layer) -> None:
        if isinstance(layer, FloatStack):
            layer.release()
        else:
            del layer._parameters["weight"]

    def adopt(self, layer: nn.Layer, method: object) -> None:
        kinds = {FloatStack: QuantStack, nn.Embedding: QuantEmbedding, nn.Linear: QuantLinear}
        layer.quant_method = method
        vars(layer).setdefault("float_class", type(layer))
        cls = next((new for old, new in kinds.items() if isinstance(layer, old)), QuantHead)
        object.__setattr__(layer, "__class__", cls)

    def buffers(self, layer: nn.Layer) -> Mapping[str, Tensor]:
        return layer._buffers

    def parameters(self, layer: nn.Layer) -> Mapping[str, Tensor]:
        return {name: each for name, each in layer._parameters.items() if each is not None}

    def bias(self, layer: nn.Layer) -> Tensor | None:
        parameters = layer._parameters  # quicker, but a bias may be parametrized or a plain tensor
        return parameters["bias"] if "bias" in parameters else getattr(layer, "bias", None)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def trainable_linear(self) -> Callable[..., Tensor]:
        from .training import linear

        return linear

    def has_gpu(self) -> bool:
        return paddle.device.cuda.device_count() > 0

    def gpu_name(self, like: Tensor) -> str:
        return paddle.device.cuda.get_device_name(like.place.gpu_device_id())

    def synchronize(self) -> None:
        paddle.device.synchronize()

    def capture(self, calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
        from paddle.device.cuda.graphs import CUDAGraph

        graph = CUDAGraph()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

        def replay(times: int = 8) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in range(times):
                graph.replay()
            self.synchronize()
            return (time.perf_counter() - start) / times

        return replay

    def on_device(self, device: object) -> Tensor:
        try:
            return paddle.zeros([1], "float32").to(str(device).replace("cuda", "gpu"))
        except (ValueError, RuntimeError) as error:
            raise QuantizationError(f"the device {device} cannot be used: {error}") from error

    def move(self, thing: Any, like: Tensor) -> Any:
        return thing.to(device=like.place)

    def buffers_for(self, layer: nn.Layer, x: Tensor) -> Mapping[str, Tensor]:
        return layer._buffers

    def multiply(
        self,
        packing: Multiplier,
        buffers: Mapping[str, Tensor],
        x: Tensor,
        bias: Tensor | None,
        experts: Tensor | None,
        activations: str,
    ) -> Tensor:
        layout = packing.layout
        if not paddle.in_dynamic_mode():
            return static.multiply(layout, buffers, x, bias, experts, activations)
        shape = x.shape
        place = x.place
        if not shape or shape[-1] != layout.k:
            raise wrong_width(layout, x)
        check_buffers(layout, buffers, self)  # an emptied tensor does not even have a place
        if not place._equals(buffers["codes"].place):
            raise QuantizationError(
                f"the input is on {place}, but the layer on {buffers['codes'].place}"
            )
        count = math.prod(shape[:-1])
        rows = x if len(shape) == 2 else _reshape(x, [count, layout.k])
        if experts is not None or layout.experts:
            check_experts(layout, experts, count)
            experts = _converted(experts, place, paddle.int32)
        if 0 in shape:
            y = paddle.matmul(x.astype("float32"), paddle.zeros([layout.k, 1]))  # keeps the graph
            return y.astype(x.dtype).expand([*shape[:-1], layout.n])
        dtype = x.dtype
        offsets = None
        if bias is not None:
            check_bias(layout, bias, self)
            offsets = _converted(bias, place, dtype)
        key = dtype, place.gpu_device_id() if place.is_gpu_place() else None

        def run(rows: Tensor) -> Tensor:
            rows = rows if rows.is_contiguous() else rows.contiguous()
            return packing.run(rows, buffers, offsets, experts, activations, key)

        def gradient(dy: Tensor) -> Tensor:
            check_buffers(layout, buffers, self)
            return kernel_for_input(packing.spec, "a16", self, dy).input_gradient(
                dy, buffers, experts
            )

        learning = paddle.is_grad_enabled()
        y = _Matmul.apply(rows, run, gradient) if learning and not x.stop_gradient else run(rows)
        if learning and bias is not None and not bias.stop_gradient:
            y = _BiasGradient.apply(y, bias)
        return y if len(shape) == 2 or experts is not None else _reshape(y, [*shape[:-1], layout.n])

    def has_memory(self, tensor: Tensor) -> bool:
        return bool(tensor.data_ptr()) and (
            not tensor.is_contiguous() or tensor._holder_size() >= tensor.size * tensor.itemsize
        )

    def assert_in_range(self, ids: Tensor, count: int) -> None:
        nn.functional.embedding(ids.astype("int64"), self.empty(ids, (count, 1), "float32"))

    def finish(self, model: nn.Layer) -> None:
        placed = [buffer for buffer in model.buffers() if buffer._is_initialized()]
        for device in {self.device(buffer) for buffer in placed}:
            self.release_memory(device)


BACKEND = PaddleBackend()
