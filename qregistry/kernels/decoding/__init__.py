"""The fused decoding step: one token through a Llama-style decoder, with no framework between."""
