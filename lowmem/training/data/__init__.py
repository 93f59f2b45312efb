"""The Trainer's position in the data, and each process's part of it."""
