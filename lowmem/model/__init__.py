"""Reading and patching the user's model: its blocks, its modes, its state, and the trace of a forward."""
