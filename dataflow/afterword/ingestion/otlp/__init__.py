"""The OpenTelemetry input: decodes export requests to spans, and assembles a trace into an activation."""
