"""Weights and whole runs on disk."""
