"""The classes that Paddle layers turn into. They keep their identity, hooks and bias."""

from typing import Any

import paddle
from paddle import Tensor, nn

from qregistry.layers.embedding import look_up
from qregistry.layers.linear import packed_method

from . import static


class Quantized(nn.Layer):
    """A layer whose weight lives in packed buffers, and whose `quant_method` multiplies."""

    quant_method: Any

    def dequantize(self) -> Tensor:
        """The weight as float32 [out, in]; for a stack, [experts, out, in]."""
        return self.quant_method.dequantize(self)

    @property
    def weight(self) -> Tensor:
        """A dequantized copy in Paddle's order, for code that multiplies by a layer's weight."""
        method = packed_method(self)
        if method is None:
            raise AttributeError("weight")  # Paddle then looks among the parameters
        if paddle.in_dynamic_mode():
            weight = paddle.cast(method.dequantize(self, effective=True), method.dtype(self))
        else:
            weight = static.effective_rows(method.layout, self._buffers, None)
        return weight if isinstance(self, nn.Embedding) else weight.mT

    def extra_repr(self) -> str:
        return str(getattr(self.quant_method, "scheme", type(self.quant_method).__name__))

    def _apply(self, func: Any, device: Any, dtype: Any, *rest: Any, **options: Any) -> None:
        """Paddle's `to(dtype)` casts integer buffers too, which would destroy packed weights."""

        def careful(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            return func(tensor, device, dtype if tensor.is_floating_point() else None, blocking)

        super()._apply(careful, device, dtype, *rest, **options)


@static.whole_layer
class QuantLinear(Quantized, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return self.quant_method.apply(self, input)


@static.whole_layer
class QuantEmbedding(Quantized, nn.Embedding):
    def forward(self, x: Tensor) -> Tensor:
        layout = self.quant_method.layout
        if paddle.in_dynamic_mode():
            rows = look_up(layout, self._buffers, x.reshape([-1]), self.quant_method.backend)
            rows = rows.reshape([*x.shape, layout.k])
        else:
            rows = static.effective_rows(layout, self._buffers, x)
        if self._padding_idx in (None, -1):
            return rows
        return rows * (x != self._padding_idx % layout.n).unsqueeze(-1).astype(rows.dtype)
