"""What all CUDA kernels share: the driver, the launcher and Triton primitives."""
