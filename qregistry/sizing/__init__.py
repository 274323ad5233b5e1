"""Choosing each layer's width so that a model fits a size with the least error."""
