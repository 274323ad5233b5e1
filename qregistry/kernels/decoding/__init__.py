"""The fused step: tokens through a decoder, with no framework between its kernels."""
