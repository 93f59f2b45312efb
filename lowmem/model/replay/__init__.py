"""Runs a forward again from the state that its modules had, and takes back what it writes."""
