"""One rank of test_parallel.py, on Paddle."""

import importlib.util
import sys

import numpy as np
import paddle

import qregistry as qr
from qregistry.backend import get_backend

paddle.disable_signal_handler()
size, rng = int(sys.argv[1]), np.random.default_rng(0)
shapes = ((768, 128), (96, 768))
weights = [rng.standard_normal(shape, np.float32) / 16 for shape in shapes]
biases = [rng.standard_normal(shape[0], np.float32) for shape in shapes]
x = paddle.to_tensor(rng.standard_normal((5, 128), np.float32))
for spec in ("wint4", "block_wise_fp8", "nvfp4"):
    for styles in (("colwise", "rowwise"), ("colwise_gather_output", "rowwise_split_input")):
        up, down = map(get_backend("paddle").linear, weights, biases)
        model = qr.quantize(
            paddle.nn.Sequential(up, paddle.nn.ReLU(), down), spec, activations="a16"
        )
        expected = model(x).numpy()
        for layer, style in zip((up, down), styles, strict=True):
            qr.parallel.shard_layer(layer, style, size)
        assert down.dequantize().shape == [96, 768 // size]
        np.testing.assert_allclose(model(x).numpy(), expected, atol=2e-5)
if sys.argv[2:] and importlib.util.find_spec("paddleformers"):
    ids = paddle.arange(3, 27).reshape([2, 12])
    whole, part = (
        qr.load(sys.argv[2], backend="paddle", tensor_parallel_size=n, activations="a16")
        for n in (1, size)
    )
    np.testing.assert_allclose(part(input_ids=ids)[0], whole(input_ids=ids)[0], atol=2e-5)
print("agreed")
