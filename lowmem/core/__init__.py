"""What a strategy is, and how the parts of several strategies are merged."""
