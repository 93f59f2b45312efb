"""ChunkedLoss: compute the output layer and its loss a few rows at a time."""
