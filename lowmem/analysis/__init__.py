"""Where the memory goes, and what would help."""
