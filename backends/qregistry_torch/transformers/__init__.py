"""qregistry in transformers."""
