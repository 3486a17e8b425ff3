"""Settings for the processes that fedsim owns: its command, and its workers. Importing it changes none."""

import atexit
import gc

COLLECT_AFTER = 200_000
"""The new objects after which Python looks for cycles."""
LARGE_BLOCK = 2**25 - 2**16
"""Nearly the largest block of memory by which glibc's allocator sets its thresholds."""


def tune_process() -> None:
    """Save the seconds that Python's collector and the system's allocator would take from a run.

    The libraries have a million objects, which the collector would visit many times while they are imported, and once
    more at the exit. And glibc returns each freed tensor to the system, unless it has once seen a larger one.
    """
    gc.set_threshold(COLLECT_AFTER)
    atexit.register(gc.freeze)
    bytes(LARGE_BLOCK)
