"""Detects a tool result that reports a failure. Capture imports this, so it must not import the service."""


def is_error_result(result: object) -> bool:
    """Return True if a tool's `result` reports a failure, by the convention of ADK or of MCP.

    ADK tools set `error` or `status`. MCP tools set `isError`, and ADK may nest their output under `result`.
    """
    if not isinstance(result, dict):
        return False
    if result.get("error") or result.get("status") == "error":
        return True
    return any(
        isinstance(payload, dict) and (payload.get("isError") is True or payload.get("is_error") is True)
        for payload in (result, result.get("result"))
    )
