"""Diverts the warnings that a statement logs to the user who ran it, from the server's log."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_notices: ContextVar[list[str] | None] = ContextVar("notices", default=None)


@contextmanager
def collecting_notices(notices: list[str]) -> Iterator[None]:
    """Within this, append the warnings that this thread logs to `notices`."""
    token = _notices.set(notices)
    try:
        yield
    finally:
        _notices.reset(token)


def _is_for_the_log(record: logging.LogRecord) -> bool:
    if (notices := _notices.get()) is not None:
        notices.append(record.getMessage())
    return notices is None


logging.getLogger("skipstone").addFilter(_is_for_the_log)
