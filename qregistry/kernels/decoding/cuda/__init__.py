"""The fused step on a GPU."""
