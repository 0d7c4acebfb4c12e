"""A function and its arguments: how they are encoded, loaded and invoked."""
