"""Plain torch in place of the compiled operators that vLLM's wheel has only for GPUs."""

import torch
import torch.nn.functional as F
from vllm import _custom_ops

ACTIVATIONS = {
    "silu_and_mul": F.silu,
    "gelu_and_mul": F.gelu,
    "gelu_tanh_and_mul": lambda x: F.gelu(x, approximate="tanh"),
}


def install():
    operators = torch.ops._C
    operators.init_cpu_memory_env = lambda nodes: None
    operators.fused_gumbel_argmax = lambda logits, seeds: logits.argmax(-1)
    operators.greedy_argmax = lambda logits: logits.argmax(-1)
    operators.compute_slot_mapping_kernel_impl = map_slots
    operators.swigluoai_and_mul = interleaved_swiglu
    operators.gelu_new = lambda output, x: output.copy_(F.gelu(x, approximate="tanh"))
    operators.static_scaled_fp8_quant = round_to_fp8
    for name, activation in ACTIVATIONS.items():
        setattr(operators, name, gated(activation))
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
    _custom_ops.cpu_attn_reshape_and_cache = write_cache
    _custom_ops.cpu_attention_with_kv_cache = attend


def install_lora_on_experts():
    """vLLM has these only in Triton. An adapter or expert of -1 is none."""
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    def add(y, x, a_stacked, b_stacked, experts, adapters, weights):
        for row, expert in enumerate(experts.tolist()):
            adapter = adapters[row * len(adapters) // len(experts)]
            if expert >= 0 and adapter >= 0:
                inputs = x[row * len(x) // len(experts)]
                pairs = zip(a_stacked, b_stacked, strict=True)
                parts = [b[adapter, expert] @ (a[adapter, expert] @ inputs) for a, b in pairs]
                y.view(len(experts), -1)[row] += weights[row] * torch.cat(parts)

    def first(self, y, x, a, b, topk_ids, topk_weights, expert_map, *_, **__):
        experts = (topk_ids if expert_map is None else expert_map[topk_ids]).flatten()
        adapters = self.token_lora_indices[: len(x)]
        add(y, x, a, b, experts, adapters, torch.ones(len(experts)))
        return None, experts, None, adapters

    def second(self, y, x, a, b, topk_weights, _, experts, __, adapters, *rest, **options):
        add(y, x, a, b, experts, adapters, topk_weights.flatten())

    PunicaWrapperCPU.add_lora_w13 = first
    PunicaWrapperCPU.add_lora_w2 = second


def install_data_parallel():
    """Collectives over parts of any size, which vLLM has only for GPUs."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def gather(self, tensors, dim, sizes):
        by_rank = [None] * self.world_size
        torch.distributed.all_gather_object(by_rank, tensors, self.cpu_group)
        return [torch.cat(parts, dim) for parts in zip(*by_rank, strict=True)]

    def scatter(self, tensor, dim, sizes):
        return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]

    CpuCommunicator.all_gatherv = gather
    CpuCommunicator.reduce_scatterv = scatter


def gated(activation):
    def operator(output, x):
        gate, up = x.chunk(2, -1)
        output.copy_(activation(gate) * up)

    return operator


def interleaved_swiglu(output, x, alpha=1.702, limit=7.0):
    gate = x[:, 0::2].clamp(max=limit)
    up = x[:, 1::2].clamp(-limit, limit)
    output.copy_((up + 1) * gate * torch.sigmoid(alpha * gate))


def round_to_fp8(output, x, scale, group_shape):
    output.copy_((x.float() / scale).clamp(-448, 448))


def map_slots(starts, positions, block_table, slots, block_size):
    """Where in the cache each new token goes."""
    for request in range(len(starts) - 1):
        tokens = slice(*starts[request : request + 2].tolist())
        blocks = block_table[request, positions[tokens] // block_size]
        slots[tokens] = blocks * block_size + positions[tokens] % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """Each cache is [blocks, heads, block size, head size]."""
    block_size = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    """Causal attention, with any sliding window and sinks."""
    for request, length in enumerate(seq_lens.tolist()):
        tokens = slice(*query_start_loc[request : request + 2].tolist())
        queries = query[tokens].transpose(0, 1).float()
        heads, count, _ = queries.shape
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        shared = heads // len(keys)
        scores = queries @ keys.repeat_interleave(shared, 0).mT * options["scale"]
        visible = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        if options["sliding_window"] > 0:
            visible = visible.triu(length - count - options["sliding_window"] + 1)
        scores = scores.masked_fill(~visible, -torch.inf)
        if (sinks := options["s_aux"]) is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, count, 1)], -1)
        weights = scores.softmax(-1)[..., :length]
        output[tokens] = (weights @ values.repeat_interleave(shared, 0)).transpose(0, 1)
