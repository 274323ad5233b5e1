"""The fused step on a CPU."""
