"""torch's engines for several processes."""
