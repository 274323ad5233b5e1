"""vLLM's layers on the simulated GPU, whose graph capture refuses every wait and upload."""

import torch

from simulator import process
from simulator.machine import machine
from support import error

from .engine import in_vllm, model_of, options, packed_parts


def move_to_gpu(model):
    """Its layers can run there. The engine around them would need a real GPU."""
    process.install()
    for part in packed_parts(model):
        part.buffers = {name: tensor.cuda() for name, tensor in part.buffers.items()}
    for module in model.modules():
        for name, bias in list(module.named_parameters(recurse=False)):
            if name.endswith("bias"):
                setattr(module, name, torch.nn.Parameter(bias.cuda(), requires_grad=False))
        if hasattr(module, "w2_bias"):  # the kernel holds the biases
            module.quant_method.moe_kernel = None
            module.quant_method.process_weights_after_loading(module)


def layers(model, x, weights, experts):
    block = model.model.layers[0]
    routed = block.mlp.experts.routed_experts
    return block.attn.qkv_proj(x)[0], routed.forward_modular(x, weights, experts)


def test_a_graph_can_hold_dense_layers_and_experts(float_model):
    def inputs(seed):
        torch.manual_seed(seed)
        return torch.randn(2, 128, dtype=torch.bfloat16), torch.rand(2, 2), torch.randint(4, (2, 2))

    @torch.inference_mode()
    def work(llm):
        model = model_of(llm)
        wanted = layers(model, *inputs(1))
        move_to_gpu(model)
        held = [tensor.cuda() for tensor in inputs(0)]
        layers(model, *held)  # as vLLM does before each capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = layers(model, *held)
        for tensor, new in zip(held, inputs(1), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert not machine.faults
        return [error(*pair) for pair in zip(found, wanted, strict=True)]

    folder = float_model("gpt_oss", "bfloat16", num_hidden_layers=1)
    errors = in_vllm(folder, work, dtype="bfloat16", quantization="wint4", **options())
    assert max(errors) < 0.01
