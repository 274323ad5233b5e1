"""What peers share, and the one that needs no framework."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from qregistry.backend import TimedLayer
from qregistry.base.arrays import Array
from qregistry.base.threads import thread_count
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import Grid, Scheme
from qregistry.numerics.weight import QuantizedWeight


def error_of(grid: Grid) -> float:
    """A bound on what plain rounding to a grid does to normal values."""
    return 0.05 if grid.number.bits == 8 else 0.2


def integer_bits(scheme: Scheme) -> int | None:
    """4 or 8 for the integer weights that most peers have a kernel for."""
    return {"int4": 4, "int8": 8}.get(scheme.weight.element)


def rounded(weight: Array, bits: int) -> tuple[QuantizedWeight, int]:
    """Symmetric codes in the largest usual group that divides the input, and that group."""
    group = next((size for size in (128, 64) if weight.shape[1] % size == 0), 32)
    return quantize_weight(weight, Scheme(Grid(f"int{bits}", (1, group)), algorithm="rtn")), group


def onnxruntime(weight: np.ndarray, scheme: Scheme) -> Iterator[TimedLayer]:
    """`MatMulNBits` with float inputs."""
    bits = integer_bits(scheme)
    if not (bits and all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))):
        return
    import onnxruntime

    graph = cache(lambda: _nbits_graph(weight, bits))

    def build() -> Callable:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        options.log_severity_level = 4  # fatal errors only
        # Its threads spin within a call, but must not take cores from the next layer.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(graph(), options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]

    nbytes = weight.size * bits // 8
    yield TimedLayer(f"onnxruntime int{bits}", build, nbytes, error_of(scheme.weight), np.asarray)


def _nbits_graph(weight: np.ndarray, bits: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    n, k = weight.shape
    quantized, group = rounded(weight, bits)
    codes = quantized.codes.view(np.uint8) + np.uint8(1 << (bits - 1))
    codes = np.pad(codes, ((0, 0), (0, -k % group))).reshape(n, -1, group)
    if bits == 4:
        codes = (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": group}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    stored = [numpy_helper.from_array(codes, "w"), numpy_helper.from_array(quantized.scales, "s")]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", x, y, stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
