"""Executes the PTX that Triton compiles, with many threads at a time as numpy arrays."""
