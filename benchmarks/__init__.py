"""Measures mistral_sched beside its peers. Run `python -m benchmarks --help`."""
