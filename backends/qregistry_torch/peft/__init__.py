"""qregistry under PEFT's adapters."""
