"""Finds blocks and chains in a model, and chooses where to cut them."""
