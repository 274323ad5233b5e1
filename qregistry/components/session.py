"""Running a portable graph in onnxruntime, on the CPU."""

import ctypes
from pathlib import Path

import numpy as np

from qregistry.base.arrays import numpy_dtype
from qregistry.base.errors import QuantizationError, require

from .bundle import Arrays, Graph

onnx = require("onnx", "onnx")
ort = require("onnxruntime", "onnx")


class Session:
    """Arrays cross as raw memory, since onnxruntime converts no bfloat16 to or from numpy."""

    def __init__(self, path: Path, graph: Graph) -> None:
        self.outputs = graph.outputs
        self.session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Arrays) -> Arrays:
        values = {
            name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
                array.view(f"u{array.itemsize}"), onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            )
            for name, array in inputs.items()
        }
        try:
            results = self.session.run_with_ort_values(list(self.outputs), values)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise QuantizationError(f"it does not run on these inputs: {error}") from error
        outputs = {}
        for (name, port), value in zip(self.outputs.items(), results, strict=True):
            outputs[name] = array = np.empty(value.shape(), numpy_dtype(port.dtype))
            size = min(array.nbytes, value.tensor_size_in_bytes())
            ctypes.memmove(array.ctypes.data, value.data_ptr(), size)
        return outputs
