"""What an operator sees of a cluster, on any store. Nothing here writes."""
