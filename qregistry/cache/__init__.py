"""The packed KV cache: its codes, its storage, its kernels, and its place in a model."""
