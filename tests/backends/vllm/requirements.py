"""Print what the installed vLLM requires, less torch and the packages that only a GPU uses."""

import re
from importlib.metadata import requires

LEFT_OUT = re.compile(
    r"torch|nvidia|nvtx|PyNvVideoCodec|flashinfer|apache-tvm|tilelang|quack|tokenspeed|humming"
    r"|fastsafetensors|instanttensor"
)

for requirement in requires("vllm"):
    if not LEFT_OUT.match(requirement) and "extra ==" not in requirement:
        print(requirement)
