"""Runs files of SQLite's sqllogictest: `python tests/support/sqllogic.py FILE...`.

Each record runs on Skipstone and on plain DuckDB. One that DuckDB also fails does not count.
"""

import hashlib
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
from oracle import plain_duckdb

import skipstone

# Of the engines that the files know, DuckDB's SQL is nearest to this one's.
_ENGINE = "postgresql"
_SETTINGS = "SET integer_division = true; SET default_null_order = 'sqlite'"
_HASHED = re.compile(r"(\d+) values hashing to ([0-9a-f]{32})")


def records(text):
    """Yield each record as the words of its first line, its SQL, and the lines of its result."""
    for paragraph in re.split(r"\n\s*\n", text):
        lines = [line for line in paragraph.splitlines() if line and not line.startswith("#")]
        applies = True
        while lines and lines[0].startswith(("skipif", "onlyif")):
            condition, engine = lines.pop(0).split()[:2]
            applies &= (engine == _ENGINE) == (condition == "onlyif")
        if lines and applies:
            head, *body = lines
            if head == "halt":
                return
            sql, _, result = "\n".join(body).partition("\n----")
            if head.startswith(("statement", "query")):
                yield head.split(), sql, result.split("\n")[1:]


def passes(run, head, sql, expected):
    """Whether a record has its expected result when its SQL is given to `run`."""
    try:
        rows = run(sql).fetchall()
    except (duckdb.Error, skipstone.Error):
        return head[:2] == ["statement", "error"]
    if head[0] == "statement":
        return head[1] == "ok"
    texts = [[_text(*each) for each in zip(row, head[1], strict=False)] for row in rows]
    values = [value for row in (sorted(texts) if "rowsort" in head else texts) for value in row]
    values = sorted(values) if "valuesort" in head else values
    if hashed := _HASHED.fullmatch(expected[0] if expected else ""):
        digest = hashlib.md5("".join(f"{value}\n" for value in values).encode()).hexdigest()
        return (str(len(values)), digest) == hashed.groups()
    return values == expected


def _text(value, kind):
    if value is None:
        return "NULL"
    if kind == "T" or isinstance(value, str):
        return re.sub("[^ -~]", "@", str(value)) or "(empty)"
    return str(int(value)) if kind == "I" else f"{value:.3f}"


def run_file(path):
    """Return the counts of records by outcome, and the SQL of those that only Skipstone failed."""
    counts, failures = Counter(), []
    with tempfile.TemporaryDirectory() as folder, skipstone.connect(folder, threads=1) as db:
        duck = plain_duckdb()
        duck.execute(f"{_SETTINGS}; SET threads = 1")
        # Tables this small would otherwise never be read through an index.
        db.sql(f"{_SETTINGS}; SET use_indexes = 'always'")
        for head, sql, expected in records(Path(path).read_text()):
            sql = re.sub(r"\ACREATE UNIQUE INDEX", "CREATE INDEX", sql)
            ours, theirs = (passes(run, head, sql, expected) for run in (db.sql, duck.execute))
            counts["passed" if ours else "failed" if theirs else "failed in DuckDB too"] += 1
            failures += [sql] if theirs and not ours else []
    return counts, failures


def main(paths):
    failed = not paths
    with ProcessPoolExecutor() as pool:
        for path, (counts, failures) in zip(paths, pool.map(run_file, paths), strict=True):
            print(f"{Path(path).name}: {', '.join(f'{n} {what}' for what, n in counts.items())}")
            print(*(f"  FAILED: {sql}\n" for sql in failures[:5]), sep="", end="", flush=True)
            failed |= bool(failures) or not counts["passed"]
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
