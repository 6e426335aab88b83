"""Workers that the lakes of many tests share, since one takes seconds to start."""

import re
from types import SimpleNamespace
from unittest.mock import patch

from skipstone import connect

REGIMES = ("gathered", "broadcast", "shuffled")


class Workers:
    def __init__(self, folder):
        self._keeper = connect(folder / "lake", cache_dir=folder / "cache")
        self.use(self._keeper).sql("ALTER WAREHOUSE shared RESUME")

    def use(self, db, size="small"):
        """Ray knows a worker by its warehouse's id, and so all these warehouses get the same."""
        with patch("skipstone.statements.warehouses.new_id", lambda: "5" * 32):
            db.sql(f"CREATE WAREHOUSE IF NOT EXISTS shared WITH (size = '{size}')")
        db.sql("USE WAREHOUSE shared; SET distribute = 'always'")
        return db

    def close(self):
        self._keeper.close()


def set_regime(monkeypatch, regime):
    """Makes few rows take the ways that many would."""
    if regime != "gathered":
        monkeypatch.setattr("skipstone.cluster.exchange.SMALL_ROWS", 0)
    if regime == "shuffled":
        monkeypatch.setattr("skipstone.cluster.joins.BROADCAST_BYTES", 0)


def report(db, query):
    """What EXPLAIN ANALYZE says of the warehouse, with a list over the workers for each figure."""
    text = db.sql(f"EXPLAIN ANALYZE {query}").fetchall()[0][1]
    names = {"processes": "process", "files": "files", "stolen": "stolen", "hits": "cache hits"}
    lines = "\n".join(line for line in text.splitlines() if line.startswith("  worker "))
    figures = {
        name: [int(each) for each in re.findall(rf"{word} ([0-9]+)", lines)]
        for name, word in names.items()
    }
    is_split = bool(lines) and "only scanned" not in text
    machines = re.findall(r" on (\S+)\)", lines)
    return SimpleNamespace(text=text, is_split=is_split, machines=machines, **figures)
