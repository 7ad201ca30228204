"""Windowed aggregation: accumulates counts, limits their cardinality, and estimates pass rates."""
