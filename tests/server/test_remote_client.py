"""`connect("grpc://...")` and the command line behave as with a local lake."""

import datetime as dt
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from server_process import PASSWORD, Account

import skipstone
from skipstone import (
    AccessError,
    ConflictError,
    DataError,
    IntegrityError,
    InterfaceError,
    OperationalError,
    ProgrammingError,
)

ENDLESS = "SELECT max(hash(range)) FROM range(10_000_000_000_000)"


@pytest.fixture(scope="module")
def account(server):
    with closing(Account(server)) as account:
        yield account


@pytest.fixture(scope="module")
def remote(account):
    return account.connect()


def read(result):
    """Return the result in each of its forms, for comparison."""
    forms = [result.columns, result.types, result.rowcount, result.scans]
    for form in (result.fetchall, result.to_text, lambda: result.to_arrow_table().schema):
        try:
            forms.append(repr(form()))
        except Exception as error:
            forms.append(type(error))
    return forms


def test_every_type_arrives_as_it_is_locally(account, remote):
    remote.sql(
        "CREATE TABLE types AS FROM test_all_types(); CREATE TABLE none AS FROM types LIMIT 0"
    )
    names = [name for name, *_ in remote.sql("DESCRIBE types")]
    queries = [f'SELECT "{name}" FROM types' for name in names] + ["FROM none"]
    queries += ["SELECT NULL, 1 a, 2 a, (1, 'x'), 5::VARIANT", "SHOW INDEXES", "CHECKPOINT", ""]
    for query in queries:
        assert read(remote.sql(query)) == read(account.owner.sql(query)), query
    for db in (remote, account.owner):
        db.sql("SET TimeZone = 'Asia/Tokyo'")
    query = "SELECT TIMESTAMPTZ '2020-01-01 00:00:00+00'"
    assert read(remote.sql(query)) == read(account.owner.sql(query))


def test_parameters_mean_the_same(account, remote):
    zone = dt.timezone(dt.timedelta(hours=2))
    for value in (
        None, True, 2**100, -0.0, float("nan"), "é'\0", b"\xff", Decimal("1.50"), UUID(int=7),
        dt.date.max, dt.datetime(2020, 1, 2, 3, tzinfo=zone), dt.time(1, tzinfo=zone), [1, None],
        dt.timedelta(-1, 5, 7), {"uuid": 1}, (1, 2), np.arange(2, dtype="int8"),
        np.datetime64("2020-01-01"), pd.Timestamp("2020-01-01 00:00:00.000001"), pd.NaT,
    ):  # fmt: skip
        query, params = "SELECT typeof($v), CAST($v AS VARCHAR)", {"v": value}
        assert remote.sql(query, params).fetchall() == account.owner.sql(query, params).fetchall()


def test_frames_and_files_are_stored_the_same(account, remote, save):
    frame = pd.DataFrame({
        "kind": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
        "when": pd.to_datetime(["2020-01-01", None]).tz_localize("Europe/Paris"),
        "span": pd.to_timedelta([1, 2], "s"), "id": [UUID(int=1), None],
    })  # fmt: skip
    batch = pa.record_batch({"n": pa.array(np.arange(5_000_000))})  # more than is held in memory
    sources = [frame, pl.DataFrame({"a": [[1], None]}), [{"d": dt.date(2020, 1, 2)}], batch]
    for at, data in enumerate(sources):
        for db, name in ((remote, f"sent{at}"), (account.owner, f"local{at}")):
            assert db.write(name, data).rowcount == db.write(name, data).rowcount == len(data)
        sent, local = remote.sql(f"FROM sent{at}"), account.owner.sql(f"FROM local{at}")
        assert sent.types == local.types and sent.df().equals(local.df())
    remote.register("registered", frame)
    assert remote.sql("SELECT kind FROM registered").fetchall() == [("b",), ("a",)]

    remote.sql("CREATE TABLE zips (zip TEXT, n INT DEFAULT 7)")
    assert remote.load("zips", save("zip\n1234\n")).rowcount == 1
    with pytest.raises(DataError, match=r"(?i)line 3"):
        remote.load("zips", save("zip,n\n1,2\n3,x\n"))
    remote.load("fresh", save("a;b\n1,5;x\n"))
    assert remote.sql("FROM zips, fresh").fetchall() == [("1234", 7, 1.5, "x")]


def test_a_stream_that_breaks_off_writes_nothing(remote):
    def batches():
        yield pa.record_batch({"i": [1]})
        raise ValueError("the source has failed")

    remote.sql("CREATE TABLE whole (i BIGINT)")
    with pytest.raises(DataError, match="the source has failed"):
        remote.write(
            "whole", pa.RecordBatchReader.from_batches(pa.schema({"i": pa.int64()}), batches())
        )
    assert remote.sql("FROM whole").fetchall() == []


@pytest.mark.thorough
def test_transactions_belong_to_threads_and_cursors(account, remote):
    remote.sql("CREATE TABLE money (id INT PRIMARY KEY, n INT); INSERT INTO money VALUES (1, 0)")
    total = "SELECT sum(n) FROM money"
    with ThreadPoolExecutor(1) as other, remote.cursor() as cursor:
        with remote.transaction():
            remote.sql("UPDATE money SET n = 5")
            assert remote.in_transaction and cursor.execute(total).fetchall() == [(5,)]
            assert other.submit(remote.sql, total).result().fetchall() == [(0,)]
        cursor.execute("BEGIN; UPDATE money SET n = 6")
        account.owner.sql("UPDATE money SET n = 7")
        with pytest.raises(ConflictError):
            remote.commit()
        with pytest.raises(IntegrityError):
            cursor.executemany("INSERT INTO money VALUES (?, 1)", [[2], [1]])
    with pytest.raises(ProgrammingError, match="LINE 1"), remote.transaction():
        remote.sql("DELETE FROM money; SELECT nothing")
    assert not remote.in_transaction and remote.sql(total).fetchall() == [(7,)]
    assert remote.version == account.owner.version and remote.check() == []


@pytest.mark.parametrize("kind", ["VARCHAR", "ENUM('a')"])
def test_an_error_in_a_late_row_is_not_taken_for_the_end(account, kind):
    late = "CAST(if(range = 20_000_000, 'x', '1') AS INT)"
    result = account.connect().sql(f"SELECT range, {late}, 'a'::{kind} FROM range(20_000_001)")
    with pytest.raises(DataError, match="Could not convert") as caught:
        result.to_arrow_table()
    assert "Traceback" not in str(caught.value)


def test_warnings_reach_the_client(remote, caplog):
    remote.sql("CREATE MATERIALIZED VIEW dice AS SELECT random()")
    assert "may vary" in caplog.text


def test_interrupt_and_close(account):
    db = account.connect(read_only=True)
    threading.Timer(0.2, db.interrupt).start()
    with pytest.raises(OperationalError, match="cancelled"):
        db.sql(ENDLESS)
    with pytest.raises(AccessError, match="read-only"):
        db.sql("CREATE TABLE t (i INT)")
    result = db.sql("FROM range(12_000_000)")
    db.close()
    assert result.to_arrow_table().num_rows == 12_000_000
    with pytest.raises(InterfaceError, match="closed"):
        db.sql("SELECT 1")


def test_a_read_only_login_is_metered_and_restricts_no_other(account):
    with account.connect(read_only=True) as reader, account.connect() as writer:
        writer.sql("CREATE TABLE t (i INT)")
        with pytest.raises(AccessError, match="read-only"):
            reader.sql("INSERT INTO t VALUES (1)")
        [usage] = reader.sql("SHOW USAGE").to_arrow_table().to_pylist()
        assert usage["compute_seconds"] > 0
        assert writer.sql("INSERT INTO t VALUES (1)").rowcount == 1


def test_wrong_addresses(server):
    login = {"user": "u", "password": "the password"}
    for location, options, kind, message in [
        ("grpc://127.0.0.1", login, InterfaceError, "host:port"),
        ("grpc://u:the password@127.0.0.1:1", login, InterfaceError, "host:port"),
        ("grpc://127.0.0.1:1", login, OperationalError, "Cannot use the server"),
        ("grpc://example.invalid:1", login, AccessError, "TLS"),
        (server.url, login, OperationalError, "Cannot use the server"),  # it is not trusted
        (server.url, {}, InterfaceError, "user and password"),
        (server.url, login | {"threads": 1}, InterfaceError, "its own"),
        (server.lake, login, InterfaceError, "for a server"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            skipstone.connect(location, **options)
        assert "the password" not in str(caught.value)


def test_the_command_line(account, save, monkeypatch):
    monkeypatch.setenv("SKIPSTONE_PASSWORD", PASSWORD)
    login = [account.server.url, "--user", f"{account.name}/boss", "--tls-ca", account.server.ca]
    command = [sys.executable, "-m", "skipstone"]
    subprocess.run([*command, "load", *login, "cli", save("a,b\n1,x\n")], check=True)
    script = f"FROM cli; {ENDLESS}"
    with subprocess.Popen(
        [*command, "sql", *login, script, "--format", "csv"], stdout=subprocess.PIPE
    ) as process:
        assert [process.stdout.readline() for _ in "ab"] == [b"a,b\n", b"1,x\n"]
        time.sleep(0.2)
        process.send_signal(2)
        assert process.wait(20) == 1
