"""Continuous evaluation for AI agents. `afterword.flow` is the map."""
