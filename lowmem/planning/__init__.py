"""Finds the fastest strategies that fit a budget."""

# Each of these registers its strategies' offers.
import lowmem.strategies.activations.options
import lowmem.strategies.checkpoint.options
import lowmem.strategies.logits.options
import lowmem.strategies.optimizer.options
import lowmem.strategies.options
import lowmem.strategies.tiles.options
import lowmem.strategies.tiles.slabs.options
import lowmem.strategies.weights.options  # noqa: F401
