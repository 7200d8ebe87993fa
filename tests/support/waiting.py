import time


def wait_until(condition, timeout=30, what=None):
    """Return the first true value of `condition()`.

    A costly condition, such as one that starts kubectl, is tried less often, so that it does not
    take the processor from what it waits for.
    """
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert began < deadline, f"gave up waiting for {what or condition}"
        time.sleep(min(0.02 + time.monotonic() - began, 0.25))
