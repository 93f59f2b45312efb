"""StepInBackward, OffloadOptimizer and QuantizeOptimizer: step the optimizer in row chunks."""
