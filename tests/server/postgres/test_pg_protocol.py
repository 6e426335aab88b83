"""PostgreSQL's protocol: transactions, portals, cancellation, errors, and hostile bytes."""

import random
import socket
import struct
import threading
import time
from contextlib import closing, suppress

import psycopg
import pytest
from psycopg import errors
from psycopg.pq import TransactionStatus
from seeds import seeds
from server_process import PASSWORD, Account, Server

RUNAWAY = "SELECT max(hash(range)) FROM range(10_000_000_000_000)"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An account on a server with no TLS, so that a test can write the bytes itself."""
    lake = tmp_path_factory.mktemp("plain") / "lake"
    with closing(Server(lake, "--memory-limit", "1GB")) as server, closing(Account(server)) as own:
        yield own


@pytest.fixture
def pg(account):
    account.owner.sql("CREATE TABLE t (k INT PRIMARY KEY, v INT NOT NULL CHECK (v < 100))")
    return account.psycopg()


def message(kind, *parts):
    body = b"".join(each.encode() + b"\0" if isinstance(each, str) else each for each in parts)
    return kind + struct.pack(">i", len(body) + 4) + body


def execute(sql, limit=0):
    start = message(b"P", "", sql, bytes(2)) + message(b"B", "", "", bytes(6))
    return start + message(b"E", "", struct.pack(">i", limit))


class Wire:
    """A client that sends bytes as they are given."""

    def __init__(self, account, logs_in=True):
        self.socket = socket.create_connection(
            ("127.0.0.1", account.server.pg_login("")["port"]), 20
        )
        self.file = self.socket.makefile("rb")
        self.startup = message(b"", b"\0\3\0\0", "user", f"{account.name}/boss", "")
        if logs_in:
            assert self.ask(self.startup + message(b"p", PASSWORD)).endswith("KZI")

    def ask(self, data):
        """Return the types of the answers up to ReadyForQuery, with its status and any SQLSTATE."""
        if data:
            self.socket.sendall(data)
        kinds = ""
        while head := self.file.read(5):
            body = self.file.read(int.from_bytes(head[1:]) - 4)
            kinds += chr(head[0])
            if head[:1] == b"E":
                kinds += f"({body.partition(bytes(1) + b'C')[2][:5].decode()})"
            if head[:1] == b"Z":
                return kinds + body.decode()
        return kinds

    def close(self):
        self.file.close()
        self.socket.close()


@pytest.mark.parametrize(
    ("sql", "sqlstate"),
    [
        ("SELEKT 1", "42601"),
        ("SELECT 1 +", "42601"),
        ("FROM nowhere", "42P01"),
        ("INSERT INTO nowhere VALUES (1)", "42P01"),
        ("SELECT nothing FROM t", "42703"),
        ("SELECT nothing(1)", "42883"),
        ("SELECT k, count(*) FROM t", "42803"),
        ("CREATE TABLE t (a INT)", "42P07"),
        ("CREATE TABLE nowhere.t (a INT)", "3F000"),
        ("SELECT 'x'::INT", "22P02"),
        ("SELECT 'x'::DATE", "22007"),
        ("SELECT 2147483647 + 1", "22003"),
        ("INSERT INTO t VALUES (1, 1), (1, 2)", "23505"),
        ("INSERT INTO t VALUES (1, NULL)", "23502"),
        ("INSERT INTO t VALUES (1, 100)", "23514"),
        ("CREATE TABLE u (k INT REFERENCES t); INSERT INTO u VALUES (1)", "23503"),
        ("BEGIN READ ONLY; INSERT INTO t VALUES (1, 1)", "25006"),
        ("SET default_transaction_read_only = on; DROP TABLE t", "25006"),
        ("BEGIN ISOLATION LEVEL SERIALIZABLE", "0A000"),
        ("BEGIN; RELEASE a", "3B001"),
        ("FROM read_csv('a.csv')", "42501"),
        ("SET client_encoding = 'LATIN1'", "22023"),
        (f"SET statement_timeout = 50; {RUNAWAY}", "57014"),
    ],
)
def test_errors_have_their_sqlstates(plain, sql, sqlstate):
    plain.owner.sql(
        "CREATE TABLE IF NOT EXISTS t (k INT PRIMARY KEY, v INT NOT NULL CHECK (v < 100))"
    )
    with plain.psycopg() as pg, pytest.raises(psycopg.Error) as caught:
        pg.execute(sql)
    assert caught.value.sqlstate == sqlstate


def test_transactions_and_their_status(account, pg):
    notices = []
    pg.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    assert pg.execute("COMMIT").statusmessage == "COMMIT"
    pg.execute("BEGIN ISOLATION LEVEL READ COMMITTED; INSERT INTO t VALUES (1, 1)")
    assert (pg.info.transaction_status, notices) == (
        TransactionStatus.INTRANS,
        ["No transaction is open."],
    )
    for sql, error in (("SELEKT", errors.SyntaxError), ("FROM t", errors.InFailedSqlTransaction)):
        with pytest.raises(error):
            pg.execute(sql)
    assert pg.info.transaction_status == TransactionStatus.INERROR
    assert pg.execute("COMMIT").statusmessage == "ROLLBACK"
    with pytest.raises(errors.UniqueViolation):  # what is sent together is one transaction
        pg.execute("INSERT INTO t VALUES (2, 2); INSERT INTO t VALUES (2, 2)")
    with pytest.raises(errors.UniqueViolation):
        pg.cursor().executemany("INSERT INTO t VALUES (%s, 0)", [[3], [4], [3]])
    assert pg.execute("FROM t").fetchall() == []
    assert pg.execute("INSERT INTO t VALUES (5, 5), (6, 6)").statusmessage == "INSERT 0 2"
    assert pg.execute("BEGIN; UPDATE t SET v = 0").pgresult.command_status == b"BEGIN"
    account.owner.sql("DELETE FROM t WHERE k = 5")
    with pytest.raises(errors.SerializationFailure):
        pg.execute("COMMIT")
    assert pg.execute("DELETE FROM t WHERE k = %s RETURNING v", [6]).fetchall() == [(6,)]
    pg.execute("BEGIN; INSERT INTO t VALUES (7, 7)")
    with pytest.raises(errors.UniqueViolation), pg.transaction():  # a savepoint
        pg.execute("INSERT INTO t VALUES (8, 8); INSERT INTO t VALUES (7, 7)")
    assert pg.execute("FROM t").fetchall() == [(7, 7)]
    pg.close()
    assert account.owner.sql("FROM t").fetchall() == []


def test_portals_and_cursors(plain):
    with closing(Wire(plain)) as wire:
        more, sync = message(b"E", "", struct.pack(">i", 2)), message(b"S")
        assert wire.ask(execute("FROM range(3)", 2) + more + more + sync) == "12DDsDCCZI"
        assert wire.ask(more + more + sync) == "E(34000)ZI"  # it ended with its transaction
        assert wire.ask(execute("") + execute("FROM nowhere") + more + sync) == "12I12E(42P01)ZI"
        assert wire.ask(execute("SELECT 1; SELECT 2") + sync) == "E(42601)ZI"
        assert wire.ask(execute("SELECT $1") + sync) == "1E(08P01)ZI"
        only_described = execute("CREATE TABLE d (a INT)")[:-10] + message(b"D", b"P", "")
        assert wire.ask(only_described + sync) == "12nZI"
        assert wire.ask(message(b"Q", "FROM d")) == "E(42P01)ZI"
    with plain.psycopg(autocommit=False) as pg, pg.cursor("Numbers") as cursor:
        cursor.execute("FROM range(%s)", [100_000])
        assert cursor.fetchmany(2) == [(0,), (1,)]
        assert sum(n for (n,) in cursor.fetchall()) == sum(range(2, 100_000))


def test_settings(account, pg):
    account.owner.sql("CREATE SCHEMA hr; CREATE TABLE hr.staff (a INT)")
    pg.execute("SET application_name = 'mine'; SET TIME ZONE 'Asia/Tokyo'; SET search_path = hr")
    pg.execute("CREATE TEMP TABLE own AS FROM staff")
    assert pg.info.parameter_status("TimeZone") == "Asia/Tokyo"
    assert pg.execute("SHOW application_name").fetchall() == [("mine",)]
    assert pg.execute("SELECT current_user, current_schemas(false)").fetchone() == ("boss", ["hr"])
    pg.execute("DISCARD ALL")
    assert pg.execute("SHOW search_path").fetchall() == [("main",)]
    assert pg.execute("SHOW TABLES").fetchall() == [("t",)]


def test_a_statement_is_cancelled_by_its_key(account):
    for _ in range(3):  # the request comes to either worker
        pg = account.psycopg()
        (timer := threading.Timer(0.2, pg.cancel_safe)).start()
        with pytest.raises(errors.QueryCanceled):
            pg.execute(RUNAWAY)
        timer.join()
        assert pg.execute("SELECT 1").fetchone() == (1,)


def test_a_login_is_checked(server, account, pg):
    login = f"{account.name}/boss"
    for options, refusal in [
        ({"password": "wrong"}, "password is wrong"),
        ({"sslmode": "disable"}, "needs TLS"),
        ({"dbname": "other"}, "no database"),
        ({"options": "-c temp_directory=/"}, "cannot set"),
    ]:
        with pytest.raises(psycopg.OperationalError, match=refusal):
            server.psycopg(login, **options)
    account.owner.sql("ALTER USER boss PASSWORD 'a new one, and long'")
    with pytest.raises(psycopg.OperationalError, match="login has ended"):
        pg.execute("SELECT 1")


def test_messages_have_a_limit(plain):
    for logs_in, start in ((False, b""), (True, b"Q")):
        with closing(Wire(plain, logs_in)) as wire:
            assert wire.ask(start + struct.pack(">i", 10**8 if logs_in else 10_001)) == "E(54000)"
    with closing(Wire(plain, logs_in=False)) as wire:
        assert wire.ask(wire.startup + message(b"Q", "SELECT 1")) == "RE(08P01)"


@pytest.mark.thorough
def test_a_large_result_streams_in_bounded_memory(plain):
    with plain.psycopg() as pg:
        rows = "SELECT range, repeat('x', 1000) FROM range(1_500_000)"
        with pg.cursor().copy(f"COPY ({rows}) TO STDOUT") as copy:
            assert sum(map(len, copy)) > 1.5e9
    assert plain.server.resident_bytes("VmHWM") < 1e9


@pytest.mark.parametrize("seed", seeds(3))
def test_no_bytes_break_the_server(plain, seed):
    """Damage valid conversations at random. Closing the server checks its log for tracebacks."""
    rng, sync = random.Random(seed), message(b"S")
    plain.owner.sql("CREATE TABLE IF NOT EXISTS f (a INT, b TEXT[], c DECIMAL(9, 2))")
    oids = [
        rng.choice([0, 16, 17, 23, 701, 1007, 1082, 1184, 1186, 1266, 1700, 2950]) for _ in "ab"
    ]

    def bound():
        values = [rng.randbytes(rng.choice([1, 4, 8, 12, 16, 28])) for _ in "ab"]
        data = b"".join(struct.pack(">i", len(each)) + each for each in values)
        parse = message(b"P", "", "SELECT $1, $2", struct.pack(">hii", 2, *rng.sample(oids, 2)))
        bind = message(b"B", "", "", struct.pack(">hhh", 1, rng.randrange(2), 2), data, bytes(2))
        return parse + bind + message(b"D", b"P", "") + message(b"E", "", bytes(4)) + sync

    conversations = [
        bound,
        lambda: execute("SELECT 1 FROM pg_class", 1) + message(b"D", b"S", "") + sync,
        lambda: message(b"Q", "BEGIN; DECLARE c CURSOR FOR FROM f; FETCH 2 c; SET jit = off; END"),
        lambda: (
            message(b"Q", "COPY f FROM STDIN") + message(b"d", b'1\t{"a"}\t2\n') + message(b"c")
        ),
        lambda: message(b"C", b"P", "x") + message(b"H") + message(b"f", "no") + sync,
    ]
    for turn in range(25):
        with closing(Wire(plain, logs_in=turn % 5 > 0)) as wire, suppress(ConnectionError):
            parts = [rng.choice(conversations)() for _ in range(12)] if turn % 5 else [wire.startup]
            for part in map(bytearray, parts):
                for _ in range(rng.randrange(3)):
                    part[rng.randrange(5 * (rng.random() < 0.9), len(part))] = rng.randrange(128)
                wire.socket.sendall(part)
            wire.socket.shutdown(socket.SHUT_WR)
            while answer := wire.ask(b""):
                assert "XX000" not in answer
    time.sleep(0.1)
    assert "Traceback" not in plain.server.log, plain.server.log


@pytest.mark.parametrize("undo", ["ROLLBACK", "ROLLBACK TO mark"])
def test_a_rollback_closes_the_cursors_that_it_undoes(pg, undo):
    for each in ("BEGIN", "DECLARE older CURSOR WITH HOLD FOR SELECT 7", "COMMIT", "BEGIN"):
        pg.execute(each)
    pg.execute("SAVEPOINT mark; INSERT INTO t VALUES (1, 1)")
    pg.execute("DECLARE newer CURSOR WITH HOLD FOR FROM t")
    pg.execute(undo)
    assert pg.execute("FETCH ALL FROM older").fetchall() == [(7,)]
    with pytest.raises(errors.InvalidCursorName):
        pg.execute("FETCH ALL FROM newer")


@pytest.mark.parametrize(
    ("options", "data", "error"),
    [("(HEADER MATCH)", "1\t1\n", "header"), ("", "1\t1\n\\.\n2\t2\n", "mark of its end")],
)
def test_a_copy_that_would_be_misread_is_refused(pg, options, data, error):
    with (
        pytest.raises(psycopg.Error, match=error),
        pg.cursor().copy(f"COPY t FROM STDIN {options}") as copy,
    ):
        copy.write(data)


def test_current_user_is_the_user_or_is_refused(pg):
    assert pg.execute("SELECT current_user").fetchone() == ("boss",)
    with pytest.raises(errors.FeatureNotSupported):
        pg.execute("SELECT current_user FROM t")


def test_a_rollback_to_a_reused_name_closes_the_cursors_since_the_older_savepoint(pg):
    cursor = "DECLARE newer CURSOR FOR SELECT 7"
    for each in ("BEGIN", "SAVEPOINT a", cursor, "SAVEPOINT a", "RELEASE a", "ROLLBACK TO a"):
        pg.execute(each)
    with pytest.raises(errors.InvalidCursorName):
        pg.execute("FETCH ALL FROM newer")
