"""Tools shared by the tests and benchmarks."""
