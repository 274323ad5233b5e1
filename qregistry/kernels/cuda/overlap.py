"""Dependent launch, from sm_90 on: a kernel starts while the one before it ends."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait for the kernels before this one. Until then only weights may be read."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def admit_next(OVERLAP: tl.constexpr):
    """Let the next kernel start, if it was launched to overlap."""
    if OVERLAP:
        PTX: tl.constexpr = "griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, False, 1)
