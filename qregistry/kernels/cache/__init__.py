"""The packed KV cache's codes and storage, and the kernels that append to it and attend over it."""
