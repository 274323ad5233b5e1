"""CUDA's autocast, which torch itself applies only to real CUDA tensors."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# The common members of torch's two lists.
NARROWED = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "bmm", "baddbmm", "mv"}
NARROWED |= {"einsum", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}
WIDENED = {"softmax", "log_softmax", "layer_norm", "group_norm", "cross_entropy", "mse_loss"}
WIDENED |= {"exp", "log", "log2", "pow", "__pow__", "rsqrt", "sum", "cumsum", "prod", "norm"}


class Autocast(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = getattr(function, "__name__", "")
        applies = torch.is_autocast_enabled("cuda") and not {"out", "dtype"} & options.keys()
        if applies and name in NARROWED | WIDENED:
            dtype = torch.get_autocast_dtype("cuda") if name in NARROWED else torch.float32

            def cast(tensor):
                eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
                return tensor.to(dtype) if eligible and tensor.is_cuda else tensor

            arguments, options = tree_map_only(Tensor, cast, (arguments, options))
        return function(*arguments, **options)


def install():
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    def enter_with_mode(self):
        if self.device == "cuda":
            self.mode = Autocast().__enter__()
        return enter(self)

    def leave_with_mode(self, *error):
        if self.device == "cuda":
            self.mode.__exit__(*error)
        return leave(self, *error)

    torch.autocast.__enter__ = enter_with_mode
    torch.autocast.__exit__ = leave_with_mode
