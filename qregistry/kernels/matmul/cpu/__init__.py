"""A numba driver over vector code that is generated for each element type."""
