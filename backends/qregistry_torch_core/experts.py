"""transformers' stacked experts: one 3-D parameter for each projection."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qregistry.backend import Slot
from qregistry.base.binding import WeaklyBound
from qregistry.naming.families import BATCHED_EXPERTS, FLAT_STACKS, SORTED_EXPERTS
from qregistry.naming.names import Kind, classify

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
# The gate, up and down stacks of DBRX's `experts.mlp`, and whether each expert is [in, out].
_FLAT = {own.rpartition(".")[2]: turned for own, turned in FLAT_STACKS.items()}


class FloatStack(nn.Module):
    """One projection on its way to becoming a `QuantStack`. Its weight is [experts, out, in]."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)


def is_transposed(module: nn.Module | None) -> bool:
    """Whether a module's stacks are [experts, in, out]."""
    return getattr(module, "is_transposed", type(module).__name__ in BATCHED_EXPERTS)


def stack_slots(module: nn.Module, name: str) -> Iterator[Slot]:
    """A slot for each stacked parameter of a module, so that none stays float unnoticed."""
    if hasattr(module, "num_experts") and _is_flat(module._modules.get("mlp")):
        yield from _flat_slots(module, name)
        return
    stacks = {k: p for k, p in module._parameters.items() if p is not None and p.dim() == 3}
    known = hasattr(module, "has_gate") or type(module).__name__ in BATCHED_EXPERTS
    known |= _is_sorted(module)
    if not known and name.rpartition(".")[2] != "experts":
        return
    for leaf, stack in stacks.items():
        count, n, k = (stack.mT if is_transposed(module) else stack).shape
        full = f"{name or 'experts'}.{leaf}"
        usable = known and (leaf in PROJECTIONS or _is_sorted(module))
        obstacle = None if usable else f"{type(module).__name__} computes its experts its own way"
        kind: Kind = "image_expert" if classify(full) == "image_expert" else "expert"
        yield Slot(full, kind, (n, k), partial(_open, module, leaf), count, obstacle)


def _is_sorted(module: nn.Module) -> bool:
    return type(module).__name__ in SORTED_EXPERTS


def _is_flat(module: nn.Module | None) -> bool:
    return all(hasattr(module, name) for name in (*_FLAT, "moe_num_experts"))


def _flat_slots(experts: nn.Module, name: str) -> Iterator[Slot]:
    for leaf in filter(experts.mlp._parameters.__contains__, _FLAT):
        count, n, k = _floats(experts.mlp, leaf).shape
        full = f"{name or 'experts'}.mlp.{leaf}"
        yield Slot(full, "expert", (n, k), partial(_open_flat, experts, leaf), count)


def _floats(module: nn.Module, leaf: str) -> Tensor:
    """A float stack as [experts, out, in]."""
    stack = getattr(module, leaf)
    if leaf in _FLAT:
        stack = stack.unflatten(0, (module.moe_num_experts, -1))
    return stack.mT if _FLAT.get(leaf, is_transposed(module)) else stack


def _open(module: nn.Module, leaf: str) -> nn.Module:
    stack = FloatStack(_floats(module, leaf))
    del module._parameters[leaf]
    module.add_module(leaf, stack)
    _replace_forward(module, _sorted_forward if _is_sorted(module) else forward)
    module._is_hf_initialized = True
    return stack


def _open_flat(experts: nn.Module, leaf: str) -> nn.Module:
    _replace_forward(experts, _flat_forward)
    return _open(experts.mlp, leaf)


def _replace_forward(module: nn.Module, function: Callable) -> None:
    # With accelerate's hooks in place, the forward pass that they wrap is `_old_forward`.
    attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    setattr(module, attribute, WeaklyBound(function, module))


def _flat_forward(experts: nn.Module, *routed: Tensor) -> Tensor:
    """Its own would call `mlp` once for each expert, with that expert's float weights."""
    return experts.mlp(*routed)


def _sorted_forward(module: nn.Module, inputs: Tensor, expert_size: list[int]) -> Tensor:
    """`expert_size` counts the consecutive rows of each expert."""
    experts = torch.repeat_interleave(torch.tensor(expert_size))
    return module.weight(inputs, experts)


def forward(
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
) -> Tensor:
    """[T, H] for each token's experts [T, k] and their weights. It never waits for the device."""
    x, routes = _routed(module, hidden_states, top_k_index)
    experts = routes.reshape(-1).to(torch.int32)
    each = project(module, _projections(module)[-1], _inner(module, x, experts), experts)
    if getattr(module, "has_post_expert_norm", False):
        each = module._apply_post_expert_norm(each, experts.clamp(max=module.num_experts - 1))
    if top_k_weights is not None:
        each = (each.view(*routes.shape, x.shape[-1]) * top_k_weights[..., None]).sum(-2)
    return each.to(x.dtype).view(hidden_states.shape)


def _routed(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tokens as rows, and the experts of each."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    if top_k_index is not None:
        return x, top_k_index
    # Each expert has a copy of every token, zeroed unless it is routed there. Those are skipped.
    count = module.num_experts
    owners = torch.arange(count, device=x.device).repeat_interleave(len(x) // count)
    return x, torch.where(x.any(-1), owners, count)[:, None]


def _projections(module: nn.Module) -> tuple[str, ...]:
    """The names that its stacks may have. The down projection is last."""
    return tuple(_FLAT) if _is_flat(module) else PROJECTIONS


def _inner(module: nn.Module, x: Tensor, experts: Tensor) -> Tensor:
    """The inputs of the down projection."""
    if _is_flat(module):
        gate, up = (project(module, leaf, x, experts) for leaf in _projections(module)[:2])
        return module.activation_fn(gate) * up
    if not hasattr(module, "gate_up_proj"):
        return module.act_fn(project(module, "up_proj", x, experts))
    gate_up = project(module, "gate_up_proj", x, experts)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def project(module: nn.Module, leaf: str, x: Tensor, experts: Tensor) -> Tensor:
    stack = getattr(module, leaf)
    bias = getattr(module, f"{leaf}_bias", None)
    if isinstance(stack, nn.Module):
        return stack(x, experts, bias)
    # A rule left this projection in float.
    stack = _floats(module, leaf).mT
    x = x.repeat_interleave(len(experts) // max(len(x), 1), dim=0)
    y = x.new_zeros(len(x), stack.shape[2])
    for expert in experts[experts < len(stack)].unique().tolist():
        rows = experts == expert
        y[rows] = x[rows] @ stack[expert] + (0 if bias is None else bias[expert])
    return y


def expert_inputs(
    module: nn.Module, leaf: str, *args: Any, **kwargs: Any
) -> Iterator[tuple[int, Tensor]]:
    """What each expert of a stacked projection multiplies in this call of its module."""
    if _is_sorted(module):
        x, sizes = args
        return ((expert, rows) for expert, rows in enumerate(x.split(sizes)) if len(rows))
    if _is_flat(module) and not module._modules.keys() & _FLAT:
        # It still runs one expert at a time, whose weights are views of the stacks.
        x, gate, *_ = args
        stack = getattr(module, _projections(module)[0])
        expert = (gate.data_ptr() - stack.data_ptr()) // gate.nbytes
        args = x, torch.full((len(x), 1), expert, device=x.device)
    return _routed_inputs(module, leaf, *args, **kwargs)


def _routed_inputs(
    module: nn.Module,
    leaf: str,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
) -> Iterator[tuple[int, Tensor]]:
    x, routes = _routed(module, hidden_states, top_k_index)
    experts = routes.reshape(-1)
    if leaf == _projections(module)[-1]:
        x = _inner(module, x, experts)
    else:
        x = x.repeat_interleave(routes.shape[-1], dim=0)
    for expert in experts[experts < len(_floats(module, leaf))].unique().tolist():
        yield expert, x[experts == expert]
