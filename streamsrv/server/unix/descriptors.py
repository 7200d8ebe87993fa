"""Finding out whether this process can open more files."""

import os


def check_spare_descriptors(count: int) -> None:
    """Raises `OSError` unless `count` more can be open. The kernel keeps no cheaper tally."""
    held = [os.open("/", os.O_PATH)]
    try:
        while len(held) < count:
            held.append(os.dup(held[0]))
    finally:
        for fd in held:
            os.close(fd)
