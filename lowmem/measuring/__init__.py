"""The memory meter and the trace of a model's modules."""
