"""Shard: divide weights, gradients and optimizer state among the processes."""
