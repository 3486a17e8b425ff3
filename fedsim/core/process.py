"""Settings for the processes that fedsim owns: its command, and its workers. Importing it changes none."""

import atexit
import gc

LARGE_BLOCK = 2**25 - 2**16
"""Nearly the largest block of memory by which glibc's allocator sets its thresholds."""


def tune_process() -> None:
    """Save the seconds that Python's collector and the system's allocator would take from a run.

    The libraries have a million objects, which the collector would visit at the exit. And glibc returns each freed
    tensor to the system, unless it has once seen a larger one.
    """
    atexit.register(gc.freeze)
    bytes(LARGE_BLOCK)
