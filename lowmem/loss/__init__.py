"""Computing a loss from a batch, and finding each micro-batch's share of it."""
