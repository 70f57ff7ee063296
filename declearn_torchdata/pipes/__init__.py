"""`Pipe`, and its steps."""
