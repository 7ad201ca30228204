"""Counters, metrics, spans and probes. The other packages write them, and decide nothing by them."""
