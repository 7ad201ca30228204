"""The LLM judge. This module exports the public interface for custom providers: see docs/judge.md."""

from afterword.judge.provider import Provider, RateLimitError, Reply, Request, TransientError

__all__ = ["Provider", "RateLimitError", "Reply", "Request", "TransientError"]
