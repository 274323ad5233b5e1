"""Generating by the fused step, for any model library: describe a model, check it, and decode."""
