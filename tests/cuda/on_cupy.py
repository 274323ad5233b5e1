"""Runs the kernels on CuPy's memory and stream, in a process where torch cannot be imported."""

import sys
import warnings

sys.modules["torch"] = None

import cupy  # noqa: E402

from cuda.cases import ROUNDING, case  # noqa: E402
from qregistry.kernels import product_for  # noqa: E402
from qregistry.kernels.cuda.bare import Bare, Block  # noqa: E402
from qregistry.kernels.cuda.check import distance, reference  # noqa: E402
from qregistry.kernels.devices import find_device  # noqa: E402


class CupyRuntime(Bare):
    def empty(self, like, shape, dtype=None):
        return self.upload(cupy.empty(shape, dtype or like.dtype))

    def upload(self, array):
        array = cupy.asarray(array)
        block = Block(array.data.ptr, array.shape, str(array.dtype))
        block.array = array
        return block

    def stream(self, device):
        return cupy.cuda.get_current_stream().ptr


warnings.filterwarnings("error", ".*gives way")
for rows in (3, 100):
    problem, x, buffers, bias, _ = case("int4", find_device("cuda"), "float16", rows, (512, 2048))
    with CupyRuntime(problem.device) as runtime, cupy.cuda.Stream() as stream:
        blocks = runtime.upload(x), runtime.upload_all(buffers), runtime.upload(bias)
        stream.synchronize()
        y = product_for(problem, runtime)(*blocks).array.get().astype("float32")
    assert distance(y, reference(problem, x, buffers, bias, None)) < ROUNDING["float16"]
