"""Sizes, devices, tensors, batches, random numbers and warnings. Nothing here knows of training."""
