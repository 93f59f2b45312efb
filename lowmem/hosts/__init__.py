"""Loops that lowmem does not run: your own, accelerate's, Lightning's and those of transformers."""
