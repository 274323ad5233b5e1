"""The packed KV cache's place in a transformers or paddleformers model."""
