"""Activation checkpointing: drop what backward needs, and recompute it on demand."""
