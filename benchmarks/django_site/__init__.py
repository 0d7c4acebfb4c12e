"""The site of `benchmarks.django`. BENCHMARK_BACKEND names its backend."""
