"""Steps the user's optimizer on a few weights at a time."""
