"""The CI gate: runs eval cases against a new release of the agent, and reports which of them regress."""
