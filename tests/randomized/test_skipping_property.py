"""Every kind of skipping gives plain DuckDB's answers, and really skips."""

import random
from collections import Counter

import duckdb
import pytest
from random_skipping import INDEXES, RandomSql, definition, insertion, settings
from seeds import USING_DEFAULT_SEEDS, seeds

from skipstone.plan.analysis import predicate_pushdown
from skipstone.plan.pruning import monotone

QUERIES_PER_KIND = 7


def fill(twins, rng):
    for table in ("t", "u"):
        twins.duck.execute(f"CREATE TABLE {table} ({definition()})")
        twins.db.sql(f"CREATE TABLE {table} ({definition()}) WITH (file_rows = 20)")
    twins.run(insertion(rng, "t", 0, 200))
    twins.run(insertion(rng, "u", rng.randrange(200), 300) + " WHERE n % 5 = 0")


def runs_without_error(twins, query):
    """Whether DuckDB runs the query without an error, both with and without its optimizer.

    A cast or a sum that fails on some row raises an error only if the plan happens to read that
    row.
    """
    try:
        for switch in ("disable", "enable"):
            twins.duck.execute(f"PRAGMA {switch}_optimizer")
            twins.duck.execute(query).fetchall()
    except duckdb.Error:
        twins.duck.execute("PRAGMA enable_optimizer")
        return False
    return True


def skips(twins, query, ordered=False):
    if not runs_without_error(twins, query):
        return False
    try:
        [result] = twins.check(query, ordered=ordered, modes=["'always'"])
    except duckdb.Error:  # it reorders the tests of an OR as it runs
        return False
    return any(s.table == "t" and s.files_read < s.files_total for s in result.scans)


def skips_for(twins, condition):
    """Whether the condition skips files. Its true, false and NULL rows must add up to all."""
    parts = [condition, f"NOT ({condition})", f"({condition}) IS NULL"]
    if not runs_without_error(twins, f"SELECT count(DISTINCT {condition}) FROM t"):
        return False
    twins.db.sql("SET use_indexes = 'always'")
    counts = [twins.db.sql(f"SELECT count(*) FROM t WHERE {p}").fetchall()[0][0] for p in parts]
    total = twins.duck.execute("SELECT count(*) FROM t").fetchall()[0][0]
    assert sum(counts) == total, f"with use_indexes, the parts of {condition} have {counts}"
    return skips(twins, f"SELECT id FROM t WHERE {condition}")


def explore(twins, seed, indexes):
    rng, skipped = random.Random(seed), Counter()
    fill(twins, rng)
    draw = RandomSql(rng, twins.duck)
    for at, index in enumerate(indexes):
        twins.db.sql(f"CREATE INDEX i{at} ON t USING {index}")
    changes = [insertion(rng, "t", 200, 290), "DELETE FROM t WHERE id % 31 = 0 OR id > 280"]
    for round_, change in enumerate([*changes, insertion(rng, "t", 290, 300)]):
        twins.run(change)
        for setting in list(settings(rng))[: 2 if round_ else 1]:
            twins.run(setting)
        for _ in range(QUERIES_PER_KIND):
            skipped["join"] += skips(twins, draw.join())
            skipped["top"] += skips(twins, draw.top_k(), ordered=True)
            skipped["totals"] += skips(twins, draw.extremes())
            for kind in ("expression", "expression", "field"):
                condition = getattr(draw, kind)()
                skipped[kind] += skips_for(twins, condition)
                skips(twins, f"SELECT id FROM t WHERE {draw.combined(condition)}")
        for at, index in [*enumerate(indexes)] * (1 if round_ else 2):
            condition = draw.indexed(index)
            skips_for(twins, draw.combined(condition))
            twins.db.sql("SET use_indexes = 'always'")
            text = twins.db.sql(f"EXPLAIN FROM t WHERE {condition}").fetchall()[0][1]
            kind = index.split()[0]
            skipped[kind] += f"({kind}): removed " in text.replace("removed 0", "")
            skipped[kind] += f"reads index i{at} " in text and "skipped" in text
            skips(twins, f"SELECT id FROM t WHERE {condition}")
    return skipped


@pytest.mark.parametrize("seed", seeds(2, quick=0))
def test_answers_match_duckdb(twins, seed):
    copies = [each for each in INDEXES if each.startswith(("sorted", "zorder"))]
    summaries = [each for each in INDEXES if each not in copies]
    indexes = [*summaries[seed % 2 :: 2], *copies[seed % 4 :: 4] * (seed % 2)]
    skipped = explore(twins, seed, indexes)
    assert twins.db.check() == []
    if USING_DEFAULT_SEEDS:
        assert all(skipped.values()), skipped
        assert skipped.keys() >= {"bloom", "ngram", "compact", "bitmap", "join", "top", "field"}


def _trust_every_call(monkeypatch):
    monkeypatch.setattr(monotone, "_keeps_order", lambda *_: True)


def _prune_every_side(monkeypatch):
    apply = predicate_pushdown.PredicatePushdown.apply
    monkeypatch.setattr(
        predicate_pushdown.PredicatePushdown,
        "apply",
        lambda self, c, _, w, s: apply(self, c, w, w, s),
    )


@pytest.mark.parametrize("sabotage", [_trust_every_call, _prune_every_side])
@pytest.mark.thorough
def test_a_wrong_pruning_rule_is_noticed(twins, monkeypatch, sabotage):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError, match="with use_indexes"):
        for seed in range(6):
            explore(twins, seed, [])
            twins.run("DROP TABLE t; DROP TABLE u; RESET default_collation")
