"""One training step: forward, backward and update. docs/architecture.md follows it through the code."""
