"""qregistry in paddleformers."""
