"""The queries of TPC-H or TPC-DS, with no index and then self-tuned, against a DuckDB file."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path

from harness.timing import timed_run
from harness.tpch_parameters import variants
from oracle import comparable
from systems.duckdb import open_duckdb

import skipstone

TABLES = "lineitem", "orders", "part", "partsupp", "supplier", "customer", "nation", "region"

PASSES = 3
_RUNS, _RUNS_OF_ONE_TEXT = 3, 9  # the worst of TPC-DS's fifty medians needs more runs


def read_queries(folder: Path) -> list[str]:
    return [path.read_text() for path in sorted(folder.glob("q*.sql"))]


def query_texts(folder: Path, has_parameters: bool) -> dict[str, list[str]]:
    """Return the text of each query for each of the first passes, and then for each timed run.

    Only TPC-H `has_parameters`. None of its timed texts is then among those of the passes.
    """
    texts, runs = {}, _RUNS if has_parameters else _RUNS_OF_ONE_TEXT
    for number, path in enumerate(sorted(folder.glob("q*.sql")), 1):
        count, text = PASSES + 1 + runs, path.read_text()
        drawn = variants(number, text, count) if has_parameters else [text] * count
        texts[path.stem.upper()] = [*drawn[:PASSES], *islice(cycle(drawn[PASSES:]), 1 + runs)]
    return texts


class Warehouse:
    """The same tables in a lake and in a DuckDB file, and the queries to run on both."""

    def __init__(
        self, sources: Sequence[Path], texts: Mapping[str, Sequence[str]], work: Path
    ) -> None:
        self._texts, self._folder = texts, work / "lake"
        self.db, self.duck = skipstone.connect(self._folder), open_duckdb(str(work / "duck.db"))
        for source in sources:
            self.duck.execute(f"CREATE TABLE {source.stem} AS FROM {str(source)!r}")
            self.db.load(source.stem, source)
        self.duck.execute("CHECKPOINT")
        self.duck_bytes = (work / "duck.db").stat().st_size

    def first_pass_with_no_cache(self) -> float:
        """Return the milliseconds of the first pass, on a connection with no scan cache."""
        with skipstone.connect(self._folder, cache_size=0) as db:
            db.sql("SET query_history = false")
            first = (texts[0] for texts in self._texts.values())
            return sum(timed_run(lambda t=t: db.sql(t).to_arrow_table())[0] for t in first)

    def passes(self) -> list[float]:
        """Run all queries a few times, in turns with DuckDB. Return Skipstone's ms for each."""
        return [
            sum(self._run(name, texts[at])[0] for name, texts in self._texts.items())
            for at in range(PASSES)
        ]

    def times(self) -> dict[str, tuple[float, float]]:
        """Return each query's median milliseconds in Skipstone and in DuckDB, after a warm-up."""
        self.db.sql("SET query_history = false")  # so that tuning never sees these
        found = {}
        for name, texts in self._texts.items():
            runs = [self._run(name, text) for text in texts[PASSES:]]
            ours, theirs = map(statistics.median, zip(*runs[1:], strict=True))
            found[name] = ours, theirs
        self.db.sql("RESET query_history")
        return found

    def tune(self) -> float:
        """Run one round of self-tuning, and return its seconds."""
        self.db.sql("ALTER LAKE SET (auto_index = '4x')")
        return timed_run(self.db.compact)[0] / 1000

    def disk(self) -> tuple[int, int]:
        """Return the bytes of the lake's live files, and those of its scan cache."""
        rows = self.db.sql("SHOW STORAGE").fetchall()
        return sum(row[2] for row in rows), sum(row[4] for row in rows)

    def _run(self, name: str, text: str) -> tuple[float, float]:
        ours, answer = timed_run(lambda: self.db.sql(text).to_arrow_table())
        theirs, expected = timed_run(lambda: self.duck.sql(text).to_arrow_table())
        if _rows(answer) != _rows(expected):
            raise SystemExit(f"Skipstone and DuckDB differ on {name}: {text}")
        return ours, theirs


def _rows(table: object) -> list:
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return comparable(list(rows), ordered=False, digits=9)
