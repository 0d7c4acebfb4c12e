"""All that knows the legacy scheduler and its table."""
