"""Strategies' contract, the training step, and what both stand on."""
