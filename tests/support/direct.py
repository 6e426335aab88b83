"""Helpers for tests of direct lookups."""

from skipstone.engine.direct_rows import DirectRows
from skipstone.table.direct import block_cache


def decode_at_once(monkeypatch):
    """Let the first lookup that could be direct decode all the blocks that it needs."""
    monkeypatch.setattr("skipstone.table.lake._LOOKUPS_BEFORE_IMPORTS", 0)
    for name in ("_EARNED", "_MAX_SAVINGS", "_SMALL_COST"):
        monkeypatch.setattr(block_cache, name, 10**15)


def is_direct(result):
    """Whether a direct lookup has given this result of a local connection."""
    return isinstance(result._rows, DirectRows)
