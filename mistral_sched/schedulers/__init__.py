"""The two schedulers, and the interface that they share."""
