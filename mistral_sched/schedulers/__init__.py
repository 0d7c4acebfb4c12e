"""The two schedulers: what each does with a job that it is given."""
