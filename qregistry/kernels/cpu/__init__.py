"""CPU kernels: a numba driver over vector code that is generated for each number format."""
