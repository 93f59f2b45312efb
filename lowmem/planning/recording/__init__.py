"""Makes the record of a forward, from a rehearsal of it."""
