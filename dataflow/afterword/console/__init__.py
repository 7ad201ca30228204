"""The web console, which consumes the output streams. The dataflow does not depend on it."""
