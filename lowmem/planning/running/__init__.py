"""Keeps a running loop within its budget."""
