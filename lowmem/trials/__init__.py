"""Runs steps of the user's job without leaving a trace, and records their memory for plans and reports."""
