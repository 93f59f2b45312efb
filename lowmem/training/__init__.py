"""The Trainer: its loop, callbacks and evaluation, its plans for a budget, and saving and resuming a run."""
