"""Steps the user's optimizer in row chunks, for the strategies that change how weights are updated."""
