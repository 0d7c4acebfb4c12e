"""What a user of either scheduler can rely on in a SQL store, checked in one process."""
