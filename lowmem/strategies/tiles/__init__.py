"""CheckpointTiles: run a block on a few samples at a time, with the whole batch's results."""
