"""An a16 step of a 3072-wide layer at 4096 tokens, against the bf16 layer. The target is 1.15x.

Needs a CUDA device.
"""

import copy

import torch
from triton.testing import do_bench

import qregistry as qr
from qregistry import steps

WIDTH, TOKENS = 3072, 4096

torch.set_grad_enabled(False)
x = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device="cuda")
plain = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH)).to(x)


def microseconds(model):
    return 1000 * do_bench(lambda: model(x), return_mode="median")


base = microseconds(plain)
print(f"{torch.cuda.get_device_name()}: bf16 {base:.0f} us")
for flag in ("tensor_wise_fp8", "block_wise_fp8", "nvfp4"):
    model = steps.attach(qr.quantize(copy.deepcopy(plain), flag, activations="native"))
    for step, mode in ((0, "a16"), (5, "native")):
        steps.set_step(model, step, 10)
        time = microseconds(model)
        print(f"{flag:16} {mode:7} {time:6.0f} us  {time / base:.2f}x")
