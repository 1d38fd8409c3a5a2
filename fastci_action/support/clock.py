"""How long the command has taken, as the one who waits for it counts."""

import time

# Until this import, Python has done little but compute.
_started = time.monotonic() - time.process_time()


def elapsed() -> float:
    return round(time.monotonic() - _started, 3)


def restart() -> None:
    """For a command that another runs in its own process."""
    global _started
    _started = time.monotonic()
