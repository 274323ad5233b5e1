"""GPU kernels, written in Triton and Gluon and launched on raw pointers."""
