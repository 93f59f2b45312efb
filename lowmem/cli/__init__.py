"""The `lowmem` command."""
