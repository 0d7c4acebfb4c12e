"""Where a due job runs."""
