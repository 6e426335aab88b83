"""Edits a SQLite catalog behind Skipstone's back, as a faulty writer would, and not as damage."""

import sqlite3
import zlib
from contextlib import closing, contextmanager

from format_reader import row_bytes

VERSIONED = ("definitions", "cubes", "log", "deaths", "summaries", "coverages")


@contextmanager
def editing(path):
    """Yield a connection to the catalog, and afterwards give the rows their right checksums."""
    with closing(sqlite3.connect(path)) as catalog, catalog:
        yield catalog
        if catalog.execute("SELECT format_version FROM lake").fetchone() == (1,):
            return
        catalog.row_factory, digest = sqlite3.Row, 0
        for table in (*VERSIONED, "folders"):
            for row in map(dict, catalog.execute(f"SELECT rowid, * FROM {table}").fetchall()):
                rowid, checksum = row.pop("rowid"), zlib.crc32(row_bytes(row))
                update = f"UPDATE {table} SET row_checksum = ? WHERE rowid = ?"
                catalog.execute(update, [checksum, rowid])
                digest += checksum * (row.get("removed", 0) is None)
        latest = "SELECT max(version) FROM commits"
        catalog.execute(f"UPDATE commits SET digest = ? WHERE version = ({latest})", [digest])
