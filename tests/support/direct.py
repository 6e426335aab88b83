"""Helpers for tests of direct lookups."""

from skipstone.engine.direct_rows import DirectRows
from skipstone.table.direct import block_cache
from skipstone.table.writer import cube_writer


def decode_at_once(monkeypatch):
    """Let the first lookup that could be direct decode all the blocks that it needs."""
    monkeypatch.setattr("skipstone.table.lake._LOOKUPS_BEFORE_IMPORTS", 0)
    for name in ("_REFILL", "_BUCKET_SIZE", "_SMALL_COST"):
        monkeypatch.setattr(block_cache, name, 10**15)


def read_by_pages(monkeypatch):
    """Write tiny pages, and let lookups decode no block but those of a copy's tail."""
    options = cube_writer.PARQUET_OPTIONS.replace("limit 16384", "limit 64")
    monkeypatch.setattr(cube_writer, "PARQUET_OPTIONS", options)
    decode_at_once(monkeypatch)
    monkeypatch.setattr(block_cache, "_REFILL_WITHOUT_ROOM", 0)
    monkeypatch.setattr(block_cache, "_SHARE_OF_CACHE", 0)


def is_direct(result):
    """Whether a direct lookup has given this result of a local connection."""
    return isinstance(result._rows, DirectRows) and not result.is_receipt
