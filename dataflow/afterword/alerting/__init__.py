"""Alert detectors and release statuses. docs/alerts.md states their guarantees."""
