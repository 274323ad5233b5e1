"""qregistry in diffusers."""
