"""Sources and sinks: the only parts that differ between `run` and `replay`."""
