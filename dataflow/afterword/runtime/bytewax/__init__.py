"""The adapter to Bytewax, and the only package that imports it."""
