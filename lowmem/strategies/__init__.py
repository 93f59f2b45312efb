"""One file for each strategy, and the helpers they share."""
