"""Finds the fastest strategies that fit a budget."""
