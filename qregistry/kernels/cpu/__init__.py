"""What all CPU kernels share: compiling, threads, raw memory and vector instructions."""
