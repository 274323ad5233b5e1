"""A simulated GPU, for running the tests marked `gpu` where there is none."""
