"""`profile`, `estimate`, `compare` and `verify`, and the advice, text and charts that they give."""
