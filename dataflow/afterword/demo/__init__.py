"""Synthetic agent traffic for `afterword demo` and the benchmarks."""
