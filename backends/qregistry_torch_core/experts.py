"""transformers' stacked experts: one 3-D parameter for each projection."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from qregistry.backend import Slot
from qregistry.base.binding import WeaklyBound
from qregistry.naming.names import Kind, classify

PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")


class FloatStack(nn.Module):
    """One projection on its way to becoming a `QuantStack`. Its weight is [experts, out, in]."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach(), requires_grad=False)


def stack_slots(module: nn.Module, name: str) -> Iterator[Slot]:
    """A slot for each stacked parameter of a module, so that none stays float unnoticed."""
    stacks = {k: p for k, p in module._parameters.items() if p is not None and p.dim() == 3}
    known = hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)
    if not known and name.rpartition(".")[2] != "experts":
        return
    for leaf, stack in stacks.items():
        count, n, k = (stack.mT if getattr(module, "is_transposed", False) else stack).shape
        full = f"{name or 'experts'}.{leaf}"
        usable = known and leaf in PROJECTIONS
        obstacle = None if usable else f"{type(module).__name__} computes its experts its own way"
        kind: Kind = "image_expert" if classify(full) == "image_expert" else "expert"
        yield Slot(full, kind, (n, k), partial(_open, module, leaf), count, obstacle)


def _open(module: nn.Module, leaf: str) -> nn.Module:
    weight = module._parameters.pop(leaf)
    module.add_module(leaf, FloatStack(weight.mT if module.is_transposed else weight))
    # With accelerate's hooks in place, the forward pass that they wrap is `_old_forward`.
    attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    setattr(module, attribute, WeaklyBound(forward, module))
    module._is_hf_initialized = True
    return module._modules[leaf]


def forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """[T, H] for each token's experts [T, k] and their weights. It never waits for the device."""
    experts = top_k_index.reshape(-1).to(torch.int32)
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    if module.has_gate:
        hidden = module._apply_gate(project(module, "gate_up_proj", x, experts))
    else:
        hidden = module.act_fn(project(module, "up_proj", x, experts))
    each = project(module, "down_proj", hidden, experts).view(*top_k_index.shape, x.shape[-1])
    return (each * top_k_weights[..., None]).sum(-2).to(x.dtype).view(hidden_states.shape)


def project(module: nn.Module, leaf: str, x: Tensor, experts: Tensor) -> Tensor:
    stack = getattr(module, leaf)
    bias = getattr(module, f"{leaf}_bias", None)
    if isinstance(stack, nn.Module):
        return stack(x, experts, bias)
    # A rule left this projection in float.
    stack = stack if module.is_transposed else stack.mT
    x = x.repeat_interleave(len(experts) // max(len(x), 1), dim=0)
    y = x.new_zeros(len(x), stack.shape[2])
    for expert in experts[experts < len(stack)].unique().tolist():
        rows = experts == expert
        y[rows] = x[rows] @ stack[expert] + (0 if bias is None else bias[expert])
    return y


def expert_inputs(
    module: nn.Module, leaf: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """What each expert of a stacked projection multiplies in this call of its module."""
    experts = top_k_index.reshape(-1)
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    if leaf != "down_proj":
        x = x.repeat_interleave(top_k_index.shape[-1], dim=0)
    elif module.has_gate:
        x = module._apply_gate(project(module, "gate_up_proj", x, experts))
    else:
        x = module.act_fn(project(module, "up_proj", x, experts))
    for expert in experts[experts < len(getattr(module, leaf))].unique().tolist():
        yield expert, x[experts == expert]
