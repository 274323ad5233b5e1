"""Dequantize-and-multiply in place of vLLM's GPU kernels.

vLLM still parses the config, makes its parameters, and loads and fuses the tensors. These read
what it then holds, and leave inputs unrounded. The real kernels' limits on shapes do not apply.
"""

import importlib
import pkgutil

import torch
import torch.nn.functional as F
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, nvfp4
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = torch.cat([MAGNITUDES, -MAGNITUDES])


def unpack(packed, bits):
    """Along the last axis, low bits first. A code may lie across two words."""
    stream = ((packed[..., None] >> torch.arange(8 * packed.element_size())) & 1).flatten(-2)
    return (stream.unfold(-1, bits, bits) << torch.arange(bits)).sum(-1)


def spread(scales, shape):
    """A scale for each weight, from one for each of equal groups. Bytes are exponents."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    for axis in (-2, -1):
        scales = scales.repeat_interleave(shape[axis] // scales.shape[axis], axis)
    return scales


def spread_blocks(scales, shape, block):
    """The same for FP8 blocks, of which the last may be partial."""
    scales = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return scales[..., : shape[-2], : shape[-1]]


def first_of(layer, *names):
    found = (getattr(layer, name, None) for name in names)
    return next((tensor.data for tensor in found if tensor is not None), None)


class Kernel:
    supports_pre_processed_weights = False

    def __init__(self, config=None, **settings):
        self.config = config
        self.settings = settings

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        self.weight = self.dequantize(layer)

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x.float(), self.weight, None if bias is None else bias.float()).to(x.dtype)


class IntegerKernel(Kernel):
    def dequantize(self, layer):
        def rows_first(setting):
            parameter = getattr(layer, self.settings[setting])
            return parameter.data if parameter.output_dim == 0 else parameter.data.T

        element = self.config.weight_type
        codes = rows_first("w_q_param_name")
        if codes.dtype != torch.int8:
            codes = unpack(codes, element.size_bits)
        zeros = element.bias
        if self.config.zero_points:
            zeros = unpack(rows_first("w_zp_param_name").T, element.size_bits).T
            zeros = spread(zeros, codes.shape)
        return (codes - zeros) * spread(rows_first("w_s_param_name"), codes.shape)


class ByteKernel(Kernel):
    def dequantize(self, layer):
        return layer.weight.float() * spread(layer.weight_scale.data, layer.weight.shape)


class FP8Kernel(Kernel):
    def dequantize(self, layer):
        codes = layer.weight.float()
        scales = first_of(layer, "weight_scale_inv", "weight_scale")
        if getattr(layer, "weight_block_size", None):
            return codes * spread_blocks(scales, codes.shape, layer.weight_block_size)
        return codes.T * scales.float().reshape(-1, 1)


class FP4Kernel(Kernel):
    def dequantize(self, layer):
        values = E2M1[unpack(layer.weight.data, 4)]
        values = values * spread(layer.weight_scale.data, values.shape)
        return values * getattr(layer, "weight_global_scale", 1)


def look_up(ids, packed, scales, hidden, bits):
    """Like vLLM's kernel, it reads whole codes from each word, and knows no zero points."""
    codes = unpack(packed[ids, :, None], bits).flatten(-2)[:, :hidden] - 2 ** (bits - 1)
    return codes * spread(scales[ids], codes.shape)


class Experts:
    """Its attributes replace those of each of vLLM's methods for experts."""

    is_monolithic = False

    def get_fused_moe_quant_config(self, layer):
        return None

    def process_weights_after_loading(self, layer):
        self.weights = {stem: dequantize_experts(self, layer, stem) for stem in ("w13", "w2")}

    def apply(self, layer, x, topk_weights, topk_ids, **_):
        experts = topk_ids.flatten().long()

        def project(stem, rows):
            y = (self.weights[stem][experts] @ rows[..., None])[..., 0]
            bias = first_of(layer, f"{stem}_bias")
            return y if bias is None else y + bias[experts]

        up = project("w13", x.float().repeat_interleave(topk_ids.shape[1], 0))
        hidden = up.new_empty(len(up), self.weights["w2"].shape[-1])
        apply_moe_activation(layer.activation, hidden, up)
        each = project("w2", hidden).unflatten(0, topk_ids.shape)
        return (each * topk_weights[..., None]).sum(1).to(x.dtype)


def dequantize_experts(method, layer, stem):
    values = first_of(layer, f"{stem}_weight_packed", f"{stem}_weight")
    scales = first_of(layer, f"{stem}_weight_scale_inv", f"{stem}_weight_scale")
    if values.dtype == torch.int32:
        values = unpack(values, method.num_bits)
        zeros = first_of(layer, f"{stem}_weight_zero_point")
        if zeros is None:
            values = values - 2 ** (method.num_bits - 1)
        else:
            values = values - spread(unpack(zeros.mT, method.num_bits).mT, values.shape)
    values = E2M1[unpack(values, 4)] if values.dtype == torch.uint8 else values.float()
    if getattr(layer, "weight_block_size", None):
        return values * spread_blocks(scales, values.shape, layer.weight_block_size)
    if scales.dim() < 3:  # one for each projection
        scales = scales.view(len(values), -1, 1)
    values = values * spread(scales, values.shape)
    second = first_of(layer, f"{stem}_weight_scale_2")  # the kernels take the gate's for both
    return values if second is None else values * second.view(len(values), -1)[:, :1, None]


def backend(choice):
    return lambda *_, **__: (choice, MarlinExperts)


STAND_INS = {
    "choose_mp_linear_kernel": lambda *_, **__: IntegerKernel,
    "init_int8_linear_kernel": ByteKernel,
    "init_mxfp8_linear_kernel": ByteKernel,
    "init_fp8_linear_kernel": FP8Kernel,
    "init_wfp8_a16_linear_kernel": FP8Kernel,
    "init_nvfp4_linear_kernel": FP4Kernel,
    "init_mxfp4_linear_kernel": FP4Kernel,
    "select_wna16_moe_backend": backend(int_wna16.WNA16MoEBackend.MARLIN),
    "select_fp8_moe_backend": backend(fp8.Fp8MoeBackend.TRITON),
    "select_mxfp8_moe_backend": backend(fp8.Fp8MoeBackend.MARLIN),
    "select_int8_moe_backend": backend(int8.Int8MoeBackend.TRITON),
    "select_nvfp4_moe_backend": backend(nvfp4.NvFp4MoeBackend.MARLIN),
    "select_mxfp4_moe_backend": backend(mxfp4.Mxfp4MoeBackend.MARLIN),
    "_dequant_gather_triton": look_up,
}
READERS = ("auto_awq", "auto_gptq", "compressed_tensors", "fp8", "modelopt", "mxfp4")
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(quantization.__path__, f"{quantization.__name__}.")
    if found.name.split(".")[4] in READERS and "flydsl" not in found.name  # that is for AMD
]


def install():
    for module in MODULES:
        for name, value in list(vars(module).items()):
            if name in STAND_INS:
                setattr(module, name, STAND_INS[name])
            elif isinstance(value, type) and value.__module__ == module.__name__:
                replace_methods(value)


def replace_methods(cls):
    if issubclass(cls, QuantizationConfig):  # in float32, rounding cannot hide a misreading
        cls.get_supported_act_dtypes = classmethod(lambda _: [torch.float32])
    if issubclass(cls, FusedMoEMethodBase):
        for name, replacement in vars(Experts).items():
            if not name.startswith("_"):
                setattr(cls, name, replacement)
