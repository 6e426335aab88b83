"""Shortens the import of the package, by keeping the garbage collector out of it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Collect no garbage in the block, and count what it has made as old afterwards.

    Imports make many objects that all stay alive, so searching them for cycles finds nothing. A
    program that has turned the collector off, or frozen objects, keeps its own arrangement.
    """
    if not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, without the search that would get them there
        gc.enable()
