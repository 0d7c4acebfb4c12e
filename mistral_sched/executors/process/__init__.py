"""`executor = process`: jobs run in child processes, which can be killed."""
