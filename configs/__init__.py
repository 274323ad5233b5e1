"""Presets and policies, installed as `qregistry.configs`."""
