"""Matches activations with outcomes, by `trace_id` and event time."""
