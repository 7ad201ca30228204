"""Polls a condition in real time."""

import time


def wait_until(condition, timeout_s=45, pause_s=0.02):
    """Call `condition` every `pause_s` until it returns a truthy value, and return that value.

    Raises `AssertionError` after `timeout_s`. The timeout only ends a hang: no test may rely on it.
    """
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition was still false after {timeout_s} s"
        time.sleep(pause_s)
    return result
