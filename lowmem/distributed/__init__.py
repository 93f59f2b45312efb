"""The processes of a run, and the collectives that keep their models equal."""
