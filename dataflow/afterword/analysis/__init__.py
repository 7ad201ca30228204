"""Offline analysis of the output: judge calibration and failure clustering."""
