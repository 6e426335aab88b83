"""Random tables, indexes, appends, deletes and conditions give plain DuckDB's answers."""

import random
from collections import Counter

import duckdb
import pytest
from random_lakes import NESTED, VALUES, ZONES, RandomQuery, RandomTable
from seeds import USING_DEFAULT_SEEDS, seeds

import skipstone
from skipstone.model.values.zone_maps import ColumnStatsArray
from skipstone.plan.analysis import scopes
from skipstone.plan.pruning import comparisons
from skipstone.table.caches import memtable

TYPES = [*VALUES, *NESTED]
QUERIES_PER_ROUND = 40


def explore(twins, seed, copies=1):
    rng = random.Random(seed)
    twins.run(f"SET TimeZone = '{rng.choice(ZONES)}'")
    # Any seven seeds in a row cover every type.
    types = [TYPES[(seed * 6 + i) % len(TYPES)] for i in range(6)]
    t = RandomTable(rng, "t", [*types, *rng.sample(list(VALUES), 3)], copies)
    u = RandomTable(rng, "u", rng.sample(list(VALUES), 3))
    for table in (t, u):
        twins.duck.execute(f"CREATE TABLE {table.name} ({table.columns()})")
        twins.db.sql(f"CREATE TABLE {table.name} ({table.columns()}) {table.options(seed)}")

    seen = Counter()
    for round_ in range(3):
        for table in (t, t, u):
            twins.run(table.insert())
            twins.db.sql(table.index(f"i{round_}_{table.rows}"))
        twins.run(t.insert())
        if rng.random() < 0.25:
            twins.db.sql("OPTIMIZE")
        if seed % 2:
            twins.run(f"DELETE FROM t WHERE id % 9 = {round_}")
        twins.check("SELECT CAST(COLUMNS(* EXCLUDE id) AS VARCHAR), sum(id) FROM t GROUP BY ALL")
        for _ in range(QUERIES_PER_ROUND):
            query = RandomQuery(rng, t, u)
            try:
                # A cast that fails on some row raises only if the plan reads that row.
                twins.duck.execute("PRAGMA disable_optimizer")
                twins.duck.execute(query.sql, query.params).fetchall()
                twins.duck.execute("PRAGMA enable_optimizer")
                twins.duck.execute(query.sql, query.params).fetchall()
            except duckdb.Error:
                twins.duck.execute("PRAGMA enable_optimizer")
                continue
            try:
                by_cost, never, always = twins.check(query.sql, query.params)
            except skipstone.DataError:
                # DuckDB reorders the tests of an OR as it runs, so the trial above can miss one.
                if USING_DEFAULT_SEEDS or " OR " not in query.sql:
                    raise
                continue
            assert all(scan.files_read == scan.files_total for scan in never.scans)
            assert all(scan.source == scan.table for scan in never.scans)
            seen["queries"] += 1
            seen["chose a copy"] += any(scan.source != scan.table for scan in by_cost.scans)
            seen["skipped in a copy"] += any(
                scan.source != scan.table and scan.files_read < scan.files_total
                for scan in always.scans
            )
            seen["read a tail"] += any(scan.tail_files_read for scan in always.scans)
    return seen


@pytest.mark.parametrize("seed", seeds(5))
def test_answers_match_duckdb(twins, monkeypatch, seed):
    monkeypatch.setattr(memtable, "_BATCH_ROWS", 3)
    seen = explore(twins, seed)
    assert seen["queries"] >= 2 * QUERIES_PER_ROUND
    if USING_DEFAULT_SEEDS:
        assert seen["chose a copy"] >= 0.1 * seen["queries"]
        assert seen["skipped in a copy"] >= 0.25 * seen["queries"]


@pytest.mark.parametrize("seed", seeds(6, quick=0, step=3))
def test_answers_match_duckdb_in_files_of_many_pages(twins, seed):
    """Here DuckDB skips too, by the blocks' statistics and the page index."""
    seen = explore(twins, seed + 1000, copies=1500)
    assert seen["skipped in a copy"] >= (0.2 * seen["queries"] if USING_DEFAULT_SEEDS else 1)


def _exclude_the_upper_end(monkeypatch):
    ranges = comparisons._ranges
    monkeypatch.setattr(
        comparisons, "_ranges", lambda op, found: ranges(op.replace("<=", "<"), found)
    )


def _forget_nulls(monkeypatch):
    from_arrays = ColumnStatsArray.from_arrays
    monkeypatch.setattr(
        ColumnStatsArray,
        "from_arrays",
        lambda low, high, nulls, values: from_arrays(low, high, nulls & ~values, values),
    )


def _forget_outer_joins(monkeypatch):
    monkeypatch.setattr(scopes, "may_accept_null", lambda test: False)


@pytest.mark.parametrize("sabotage", [_exclude_the_upper_end, _forget_nulls, _forget_outer_joins])
@pytest.mark.thorough
def test_a_broken_bound_check_is_noticed(twins, monkeypatch, sabotage):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match="with use_indexes"):
        for seed in range(12):
            explore(twins, seed)
            twins.run("DROP TABLE t; DROP TABLE u")
