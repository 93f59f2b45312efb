"""The parts of ChunkedLoss: a stand-in for the logits, and the arithmetic that it defers."""
