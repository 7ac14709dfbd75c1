"""Waiting for a condition, with a deadline."""

import time


def wait_until(condition, what="the condition", timeout=60.0):
    """Return the first true value of `condition()`, or fail the test."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up after {timeout:g} s waiting for {what}")
        time.sleep(0.02)
    return value
