"""Random views, queries and changes give plain DuckDB's answers, and the views are really used."""

import random
from collections import Counter

import pytest
import random_views as draw
from seeds import USING_DEFAULT_SEEDS, seeds

VIEWS = 3
ROUNDS = 5
MAINTENANCE = [
    "CHECKPOINT", "OPTIMIZE", "OPTIMIZE m0", "VACUUM RETAIN 0 SECONDS",
    *(f"REFRESH MATERIALIZED VIEW m{at}" for at in range(VIEWS)),
]  # fmt: skip


def fill(twins, rng):
    for table, columns in draw.TABLES.items():
        twins.duck.execute(f"CREATE TABLE {table} ({columns})")
        parts = rng.choice(["", "PARTITIONED BY (h)"]) if table == "f" else ""
        own = f"file_rows = 150, write_only = {rng.random() < 0.6}"
        twins.db.sql(f"CREATE TABLE {table} ({columns}) {parts} WITH ({own})")
        twins.run(draw.rows_for(rng, table, {"f": 400, "d": 9, "e": 5}[table]))


def create_views(twins, rng):
    views = [draw.view(rng) for _ in range(VIEWS)]
    for at, view in enumerate(views):
        names = ", ".join(f"v{n}" for n in range(len(view.keys) + len(view.aggregates or ())))
        order, text = rng.choice(["", "", "CLUSTER BY (v0)"]), view.sql(rng)
        twins.duck.execute(f"CREATE VIEW m{at} ({names}) AS {text}")
        twins.db.sql(f"CREATE MATERIALIZED VIEW m{at} ({names}) {order} AS {text}")
    return views


def ask(twins, rng, views, used):
    for at, view in enumerate(views):
        is_behind = twins.db.sql("SHOW MATERIALIZED VIEWS").fetchall()[at][5] != 0
        texts = [draw.wrapped(rng, draw.query(rng, view).sql(rng)) for _ in range(2)]
        for text in [*texts, draw.correlated(rng, view)]:
            [result] = twins.check(text, modes=["'always'"])
            is_used = any(scan.source.startswith("m") for scan in result.scans)
            used[(is_behind, is_used) if text in texts else ("correlated", is_used)] += 1
        shown = (
            "* REPLACE (lower(v{0}) AS v{0})".format(view.keys.index("c"))
            if "c" in view.keys
            else "*"
        )
        where = rng.choice(["", "WHERE v0 IS NOT NULL"])
        twins.check(f"SELECT {shown} FROM m{at} {where}", modes=[rng.choice(["true", "'always'"])])


@pytest.mark.parametrize("seed", seeds(4, quick=2))
def test_views_change_no_answer(twins, seed):
    rng, used = random.Random(seed), Counter()
    twins.float_digits = 12  # over a join, DuckDB's own last digit of a mean depends on its plan
    fill(twins, rng)
    views = create_views(twins, rng)
    ask(twins, rng, views, used)
    for _ in range(ROUNDS):
        is_open = rng.random() < 0.2
        twins.run("BEGIN" if is_open else "SELECT 1")
        for _ in range(rng.randint(1, 3)):
            twins.run(draw.change(rng))
        if not is_open and rng.random() < 0.5:
            twins.db.sql(rng.choice(MAINTENANCE))
        ask(twins, rng, views, used)
        twins.run(rng.choice(["COMMIT", "ROLLBACK"]) if is_open else "SELECT 1")
    assert twins.db.check() == []
    if USING_DEFAULT_SEEDS:
        plain = used.total() - used["correlated", False] - used["correlated", True]
        assert used[False, True] + used[True, True] >= plain / 3
        assert used[True, True] >= 3  # with rows that came or went since the refresh
