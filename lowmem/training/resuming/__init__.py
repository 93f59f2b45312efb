"""How a script that is started again finds its place in a saved run."""
