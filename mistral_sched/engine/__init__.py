"""When a job runs: timers, the loops that feed and fire them, and an engine's membership."""
