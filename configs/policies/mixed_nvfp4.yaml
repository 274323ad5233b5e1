# The fp8 policy, with NVFP4 for most of the language model and of the diffusion transformer.
quantization: fp8
components:
  llm: nvfp4
  dit: nvfp4
