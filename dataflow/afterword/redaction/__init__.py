"""Replaces personal data and secrets in text. Capture and the service both use it.

RE2 performs every search, over UTF-8 bytes, so the time is linear in the length of any text. Python's `re`
is applied only to a bounded range, or with a pattern that cannot backtrack.
"""

from afterword.redaction.redactor import Redactor

__all__ = ["Redactor"]
