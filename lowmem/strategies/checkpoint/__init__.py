"""CheckpointSequential and CheckpointBlocks: drop activations, and recompute them in backward."""
