"""Benchmarks every interface at a small size, a typical size and ten times the typical size."""
