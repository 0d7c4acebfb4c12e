"""Changes to the schema. `migrate.py` starts them, or `hosted.py` in a host's transaction."""
