"""One captured job, from its start to its stored outcome. Begin with `pipeline`."""
