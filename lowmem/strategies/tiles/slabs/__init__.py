"""Tiles that cut inside a sample."""
