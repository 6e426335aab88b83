"""With `auto_index`, maintenance makes and drops indexes and views by itself."""

import subprocess
import sys
import time

import pytest
from oracle import Twins
from work_as_time import time_by_work

import skipstone
from skipstone.statements.tuning.stopwatch import Stopwatch

ROWS = """SELECT i AS id, (hash(i, 1) % 9000)::INT AS customer, (hash(i, 2) % 9000)::INT AS item,
    (hash(i, 3) % 20)::INT AS shop, (hash(i, 4) % 999)::INT AS total FROM range(50000) r(i)"""
TABLE = f"CREATE TABLE t WITH (file_rows = 4096) AS {ROWS}"
BY_CUSTOMER = "SELECT id, total FROM t WHERE customer = {}"
BY_ITEM = "SELECT id, total FROM t WHERE item = {}"
BY_SHOP = "SELECT shop, sum(total) FROM t WHERE shop > {} GROUP BY shop"


@pytest.fixture
def twins(db, monkeypatch):
    time_by_work(monkeypatch)
    twins = Twins(db)
    twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
    db.sql(f"{TABLE}; ALTER LAKE SET (auto_index = '4x')")
    return twins


def run(db, *forms):
    for form in forms:
        for value in (1, 2, 3):
            db.sql(form.format(value)).fetchall()


def round_after(db, *forms):
    """Run the queries and a round. Return the actions of that round."""
    run(db, *forms)
    before = len(log(db))
    db.compact()
    return [row[1] for row in log(db)[before:]]


def log(db):
    return db.sql("SHOW TUNING").fetchall()


def indexes(db):
    return [row[0] for row in db.sql("SHOW INDEX ON t")]


def test_a_round_builds_what_the_queries_need_and_then_rests(twins):
    db = twins.db
    assert round_after(db, BY_CUSTOMER, BY_SHOP) == ["create", "create"]
    for form in (BY_CUSTOMER, BY_SHOP):
        assert twins.scans(form.format(7))[0].source.startswith("auto_")
    assert db.sql("SHOW TUNING").columns == [
        "time", "action", "statement", "bytes", "expected_speedup", "measured_speedup", "reason",
    ]  # fmt: skip
    assert all(size > 0 and measured > 1.25 for _, _, _, size, _, measured, _ in log(db))
    assert db.sql("SHOW TABLES").fetchall() == [("t",)]
    assert not any(round_after(db, BY_CUSTOMER, BY_SHOP) for _ in range(3))
    assert not any(round_after(db) for _ in range(9))  # a lake that nobody queries loses nothing
    twins.run("DELETE FROM t WHERE id % 3 = 0; INSERT INTO t VALUES (-1, 7, 7, 19, 5)")
    db.compact()
    twins.check(BY_SHOP.format(7))
    assert db.check() == []


def test_it_is_off_by_default_and_after_reset(db, lake):
    db.sql(TABLE)
    assert round_after(db, BY_CUSTOMER) == []
    db.sql("ALTER LAKE SET (auto_index = '1GB'); ALTER LAKE RESET (auto_index)")
    assert round_after(db, BY_CUSTOMER) == []
    for sql, message in [
        ("ALTER LAKE SET (auto_index = 'big')", "such as '3x'"),
        ("ALTER LAKE SET (auto_index = true)", "such as '3x'"),
        ("ALTER LAKE SET (auto_indexes = '3x')", 'Did you mean "auto_index"'),
        ("SET tuning_share = 2", "from 0 to 1"),
    ]:
        with pytest.raises(skipstone.ProgrammingError, match=message):
            db.sql(sql)
    with skipstone.connect(lake, read_only=True) as reader, pytest.raises(skipstone.AccessError):
        reader.sql("ALTER LAKE SET (auto_index = '3x')")


@pytest.mark.parametrize("statement", ["ADVISE APPLY", None])
def test_what_slows_a_query_down_is_never_seen(twins, monkeypatch, caplog, statement):
    db, version = twins.db, twins.db.version
    slowed = "SELECT total FROM t WHERE customer = {}"
    time_by_work(monkeypatch, lambda sql, read: 99 if "id" not in sql and "t" not in read else 1)
    run(db, BY_CUSTOMER, slowed)
    db.sql("ALTER LAKE SET (auto_index = '4x')")
    db.sql(statement) if statement else db.compact()
    assert not any(name.startswith(("by_", "auto_by")) for name in indexes(db))
    assert "times slower" in (caplog.text if statement else str(log(db)))
    assert db.version == version + len(indexes(db))
    if not statement:  # nor is it tried again
        assert "reject" not in round_after(db, *[BY_CUSTOMER] * 5)


@pytest.mark.thorough
def test_it_follows_a_workload_that_changes_and_leaves_users_indexes_alone(twins):
    db = twins.db
    db.sql("CREATE INDEX mine ON t (total) INCLUDE (total); ALTER LAKE SET (auto_index = '9x')")
    assert round_after(db, BY_CUSTOMER) == ["create"]
    actions = [action for _ in range(7) for action in round_after(db, BY_ITEM)]
    assert actions == ["create", "drop"] and "no query has used it" in log(db)[-1][-1]
    assert [name[:12] for name in sorted(indexes(db))] == ["auto_by_item", "mine"]


@pytest.mark.thorough
def test_with_room_for_one_index_it_does_not_flap(twins):
    db = twins.db
    round_after(db, BY_CUSTOMER)
    db.sql(f"ALTER LAKE SET (auto_index = '{int(log(db)[0][3] * 1.1)}B')")
    assert all("drop" not in round_after(db, form) for form in (BY_ITEM, BY_CUSTOMER) * 4)
    assert any("drop" in round_after(db, BY_ITEM) for _ in range(3))
    assert ["item" in name for name in indexes(db)] == [True]


def test_it_drops_what_a_smaller_budget_has_no_room_for(twins):
    round_after(twins.db, BY_CUSTOMER)
    twins.db.sql("ALTER LAKE SET (auto_index = '1x')")
    assert round_after(twins.db) == ["drop"] and indexes(twins.db) == []


@pytest.mark.thorough
def test_it_drops_what_costs_the_writes_too_much(twins, monkeypatch):
    monkeypatch.setattr("skipstone.maintain.advisor.review._REWRITES", 1e6)
    round_after(twins.db, BY_CUSTOMER)
    twins.db.sql("INSERT INTO t FROM t LIMIT 20000")
    assert round_after(twins.db, BY_CUSTOMER)[0] == "drop"
    assert "costs the writes" in str(log(twins.db))


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t DROP customer; ALTER TABLE t DROP shop",
        "ALTER TABLE t ALTER customer TYPE INT[] USING [1]; ALTER TABLE t RENAME shop TO store",
        "ALTER TABLE t RENAME TO u; CREATE TABLE t AS SELECT 1 AS id",
        "CREATE OR REPLACE TABLE t AS SELECT 1 AS id",
    ],
)
def test_what_it_made_is_in_nobodys_way(twins, change):
    assert round_after(twins.db, BY_CUSTOMER, BY_SHOP) == ["create", "create"]
    twins.run(change)
    twins.db.compact()
    twins.check("SELECT count(id) FROM t")
    assert twins.db.check() == []


def test_a_users_change_during_a_trial_wins(twins, lake, monkeypatch):
    timings = Stopwatch.timings

    def after_a_drop(self, history):
        with skipstone.connect(lake) as other:
            other.sql("ALTER TABLE t DROP COLUMN IF EXISTS customer")
        return timings(self, history)

    monkeypatch.setattr(Stopwatch, "timings", after_a_drop)
    assert round_after(twins.db, BY_CUSTOMER) == ["reject"]
    assert indexes(twins.db) == [] and twins.db.check() == []


def test_no_write_waits_for_a_tuned_view(twins):
    db = twins.db
    assert round_after(db, BY_SHOP) == ["create"]
    twins.run("INSERT INTO t FROM t WHERE id < 5000")
    assert db.sql("SHOW MATERIALIZED VIEWS").fetchone()[5] == 5000
    assert twins.scans(BY_SHOP.format(7))[0].source.startswith("auto_")
    db.compact()
    assert db.sql("SHOW MATERIALIZED VIEWS").fetchone()[5] == 0


@pytest.mark.thorough
def test_erasing_the_history_erases_its_values_from_the_log_and_from_views(twins):
    db, secret = twins.db, "SELECT sum(id) FILTER (item = 8642) FROM t WHERE shop = {}"
    assert round_after(db, secret, BY_CUSTOMER) == ["create", "create"]
    assert "8642" in str(db.sql("SHOW MATERIALIZED VIEWS").fetchall())
    db.sql("VACUUM RETAIN 0 SECONDS")
    assert log(db) == db.sql("SHOW MATERIALIZED VIEWS").fetchall() == []
    assert round_after(db) == [] and len(indexes(db)) == 1


@pytest.mark.thorough
def test_an_index_on_an_expression_stays_out_of_the_way_and_goes_with_its_literals(twins):
    db, lookup = twins.db, "SELECT total FROM t WHERE xor(customer, 8642) = 20{}"
    assert round_after(db, lookup) == ["create"]
    assert twins.scans(lookup.format(7))[0].source.startswith("auto_by_expression")
    twins.run("SET integer_division = true; INSERT INTO t FROM t")
    db.sql("OPTIMIZE t; RESET integer_division; VACUUM RETAIN 0 SECONDS")
    assert indexes(db) == [] and round_after(db, lookup) == ["create"]
    twins.run("ALTER TABLE t ALTER customer TYPE BIGINT")
    twins.check(lookup.format(7))


@pytest.mark.thorough
def test_a_query_that_no_longer_ends_does_not_hold_a_round_up(twins, monkeypatch):
    monkeypatch.setattr("skipstone.maintain.advisor.workload._LEAST_SECONDS_ALLOWED", 0.5)
    db = twins.db
    db.sql("CREATE TABLE size AS SELECT 1 AS n")
    ids = "(SELECT max(id) FROM t WHERE customer = 7)"
    db.sql(f"SELECT max(hash(i)) + {ids} FROM size, range(n) r(i)").fetchall()
    db.sql("UPDATE size SET n = 2000000000")
    assert round_after(db, BY_CUSTOMER) == ["create"]


@pytest.mark.thorough
def test_rounds_for_one_table_leave_the_others_queries_for_later(twins):
    db = twins.db
    db.sql("CREATE TABLE other AS SELECT 1 AS n")
    run(db, BY_CUSTOMER)
    for _ in range(4):
        run(db, "FROM other WHERE n = {}")
        db.compact("other")
    assert log(db) == [] and round_after(db) == ["create"]


def test_what_a_user_drops_does_not_come_straight_back(twins):
    round_after(twins.db, BY_CUSTOMER)
    twins.db.sql(f"DROP INDEX {indexes(twins.db)[0]}")
    round_after(twins.db, BY_CUSTOMER)
    assert not any(name.startswith("auto_by") for name in indexes(twins.db))


@pytest.mark.plain_folder
def test_an_encrypted_lake_keeps_its_log_secret(lake, root_key, monkeypatch):
    time_by_work(monkeypatch)
    with skipstone.connect(lake, key=root_key) as db:
        db.sql(f"{TABLE}; ALTER LAKE SET (auto_index = '4x')")
        assert round_after(db, BY_CUSTOMER) == ["create"]
        db.sql("ROTATE KEYS; REKEY; VACUUM")
        assert "customer" in log(db)[0][2]
    assert not any(b"customer" in path.read_bytes() for path in lake.glob("skipstone.db*"))


@pytest.mark.plain_folder
@pytest.mark.thorough
def test_the_job_tunes_and_may_be_killed(db, lake):
    db.sql("CREATE TABLE t AS SELECT i AS id, i % 50 AS k FROM range(4000000) r(i)")
    db.sql("ALTER LAKE SET (auto_index = '3x')")
    run(db, query := "SELECT k, sum(id), avg(sqrt(id)) FROM t WHERE k > {} GROUP BY k")
    db.sql("SHOW QUERIES")  # stores the history
    command = [sys.executable, "-m", "skipstone", "compact", str(lake), "--watch"]
    for patience in (1.5, 120):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            deadline = time.monotonic() + patience
            while not log(db) and time.monotonic() < deadline:
                time.sleep(0.1)
            job.kill()
    assert db.sql(query.format(7)).scans[0].source.startswith("auto_") and db.check() == []
