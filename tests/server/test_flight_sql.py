"""The server speaks Flight SQL to the ADBC driver, over TLS."""

import datetime as dt
import threading
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from adbc_driver_manager import dbapi
from pyarrow import flight
from server_process import PASSWORD, Account

from skipstone.server.flight import messages

ROWS = pa.table({"id": [1, 2], "day": [dt.date(2020, 1, 2), None]})


@pytest.fixture(scope="module")
def account(server):
    with closing(Account(server)) as account:
        account.owner.sql("""CREATE SCHEMA shop; CREATE VIEW shop.a_view AS SELECT 1 AS one;
                             CREATE TABLE shop.items (id INT PRIMARY KEY, price DECIMAL(6, 2));
                             INSERT INTO shop.items VALUES (1, 1.5), (2, 2.5)""")
        yield account


@pytest.fixture(scope="module")
def cursor(account):
    with account.adbc().cursor() as cursor:
        yield cursor


@pytest.fixture(scope="module")
def bare(account):
    """A class of logged-in Flight clients, for the calls that the ADBC driver does not make."""

    class Bare:
        def __init__(self):
            server = account.server
            self.client = flight.connect(server.url, tls_root_certs=Path(server.ca).read_bytes())
            token = self.client.authenticate_basic_token(f"{account.name}/boss", PASSWORD)
            self.options = flight.FlightCallOptions(headers=[token])

        def info(self, name, **fields):
            descriptor = flight.FlightDescriptor.for_command(messages.pack(name, **fields))
            return self.client.get_flight_info(descriptor, self.options)

        def fetch(self, info):
            return self.client.do_get(info.endpoints[0].ticket, self.options)

        def rows(self, name, **fields):
            return self.fetch(self.info(name, **fields)).read_all().to_pylist()

    return Bare


def run(cursor, sql, params=None):
    cursor.execute(sql, params)
    return cursor.fetchall()


def test_queries_updates_and_parameters(cursor):
    assert run(cursor, "SELECT price FROM shop.items WHERE id = ?", [2]) == [(Decimal("2.50"),)]
    assert run(cursor, "SELECT $b || $a", pa.table({"a": ["x"], "b": ["y"]})) == [("yx",)]
    assert run(cursor, "SELECT $2 - $1", [1, 5]) == [(4,)]
    assert run(cursor, "FROM shop.items WHERE false") == [] and len(cursor.description) == 2
    cursor.execute("CREATE TABLE notes (id INT PRIMARY KEY, note TEXT)")
    cursor.executemany("INSERT INTO notes VALUES (?, ?)", [(1, "a"), (2, None)])
    assert cursor.rowcount == 2
    with pytest.raises(dbapi.Error, match=r"[Dd]uplicate"):
        cursor.executemany("INSERT INTO notes VALUES (?, ?)", [(3, "c"), (1, "d")])
    cursor.execute("UPDATE notes SET note = ? WHERE note IS NULL", ["b"])
    both = run(cursor, "SELECT note FROM notes WHERE id = ?", pa.table({"id": [2, 3, 1]}))
    assert both == [("b",), ("a",)]
    assert run(cursor, "DELETE FROM notes WHERE id = 1 RETURNING note") == [("a",)]
    with pytest.raises(dbapi.Error, match='Did you mean "notes"') as caught:
        cursor.execute("FROM note")
    assert "Traceback" not in str(caught.value)


def test_no_value_is_changed_on_the_way(cursor):
    largest = 2**128 - 1
    query = (
        f"SELECT {largest}::UHUGEINT, ['01:00:00+02'::TIMETZ], '101'::BIT, 'a'::ENUM('a'), sum(2)"
    )
    assert run(cursor, query) == [(str(largest), ["01:00:00+02"], "101", "a", 2)]
    for query in ("FROM test_all_types()", "SHOW INDEXES", "FROM shop.items AT (VERSION => 4)"):
        schema = cursor.adbc_execute_schema(query)
        cursor.execute(query)
        assert cursor.fetch_arrow_table().schema == schema
    assert cursor.adbc_prepare("FROM shop.items WHERE id = ?").types == [pa.int32()]


@pytest.mark.parametrize(
    "sql", ["PIVOT shop.items ON id USING sum(price)", "SELECT ?", "VACUUM shop.items DRY RUN"]
)
def test_a_statement_with_rows_is_described_with_columns(account, sql):
    """JDBC's driver takes a statement without them for an update, and drops its rows."""
    with account.adbc().cursor() as cursor:
        assert len(cursor.adbc_execute_schema(sql)) > 0


def test_a_timestamp_parameter_is_described_in_milliseconds_and_takes_more(cursor):
    query, time = "SELECT ?::TIMESTAMP", dt.datetime(2024, 5, 6, 7, 8, 9, 123456)
    assert cursor.adbc_prepare(query).types == [pa.timestamp("ms")]
    assert run(cursor, query, [time]) == [(time,)]


def test_a_wide_result_comes_in_pieces_that_the_driver_takes(cursor):
    cursor.execute("SELECT repeat('x', if(range < 40, 1_000_000, 1)) FROM range(100_000)")
    assert cursor.fetch_arrow_table().num_rows == 100_000


def test_ingestion(cursor, account):
    def count(name):
        return run(cursor, f"SELECT count(*) FROM {name}")[0][0]

    with pytest.raises(dbapi.Error, match="does not exist"):
        cursor.adbc_ingest("days", ROWS, "append")
    assert cursor.adbc_ingest("days", ROWS, "create") == 2
    with pytest.raises(dbapi.Error, match="already exists"):
        cursor.adbc_ingest("days", ROWS, "create")
    cursor.adbc_ingest("days", ROWS.select(["day", "id"]), "create_append")
    assert account.owner.sql("FROM days").to_arrow_table() == pa.concat_tables([ROWS, ROWS])
    cursor.adbc_ingest("days", ROWS.select(["id"]), "replace")
    assert run(cursor, "FROM days") == [(1,), (2,)]
    cursor.adbc_ingest('odd "name".x', ROWS.to_batches()[0].slice(0, 0), db_schema_name="shop")
    assert count('shop."odd ""name"".x"') == 0
    for mode in ("create", "append"):
        cursor.adbc_ingest("days", ROWS, mode, temporary=True)
    assert (count("temp.days"), count("skipstone.main.days")) == (4, 2)


def test_transactions(account):
    connection, owner = account.adbc(autocommit=False), account.owner
    with connection.cursor() as cursor:
        cursor.adbc_ingest("ledger", ROWS)
        assert run(cursor, "SELECT count(*) FROM ledger") == [(2,)]
        assert ("ledger",) not in owner.sql("SHOW TABLES").fetchall()
        connection.commit()
        for id_, end in ((3, connection.commit), (4, connection.rollback), (5, connection.commit)):
            cursor.execute("INSERT INTO ledger (id) VALUES (?)", [id_])  # it is prepared only once
            end()
        assert owner.sql("SELECT list(id) FROM ledger").fetchall() == [([1, 2, 3, 5],)]
        cursor.execute("DELETE FROM ledger WHERE id = 1")
        owner.sql("DELETE FROM ledger WHERE id = 1")
        with pytest.raises(dbapi.Error, match="Another transaction"):
            connection.commit()


def test_cancellation(cursor, bare):
    threading.Timer(0.2, cursor.adbc_cancel).start()
    with pytest.raises(dbapi.Error, match=r"(?i)cancel"):
        cursor.execute("SELECT max(hash(range)) FROM range(10_000_000_000_000)")
    assert run(cursor, "SELECT 1") == [(1,)]

    client, other = bare(), bare()
    query = "FROM range(10_000_000_000_000) WHERE range < 12_000_000 OR hash(range) = 0"
    info = client.info("CommandStatementQuery", query=query)
    with pytest.raises(flight.FlightError, match="Run the query again"):
        other.fetch(info)  # a ticket is its session's
    cancel = flight.Action(
        "CancelFlightInfo", messages.dump("CancelFlightInfoRequest", info=info.serialize())
    )
    threading.Timer(0.7, lambda: list(client.client.do_action(cancel, client.options))).start()
    with pytest.raises(flight.FlightCancelledError):
        list(client.fetch(info))


def test_metadata(account, bare):
    connection, client = account.adbc(), bare()
    assert connection.adbc_get_info()["vendor_name"] == "Skipstone"
    assert connection.adbc_get_table_types() == ["TABLE", "VIEW"]
    schema = connection.adbc_get_table_schema("items", db_schema_filter="shop")
    assert [(each.type, each.nullable) for each in schema] == [
        (pa.int32(), False),
        (pa.decimal128(6, 2), True),
    ]
    found = connection.adbc_get_objects(db_schema_filter="sh%", table_types_filter=["VIEW"])
    [shop] = found.read_all().to_pylist()[0]["catalog_db_schemas"]
    assert [
        (t["table_name"], t["table_columns"][0]["column_name"]) for t in shop["db_schema_tables"]
    ] == [("a_view", "one")]
    connection.adbc_connection.set_options(**{"adbc.flight.sql.session.option.schema": "shop"})
    assert connection.adbc_current_db_schema == "shop"

    for pattern, names in (("i_ems", ["items"]), ("i\\_ems", []), ("a\\_%", ["a_view"]), ("*", [])):
        assert [
            r["table_name"]
            for r in client.rows("CommandGetTables", table_name_filter_pattern=pattern)
        ] == names
    assert client.rows("CommandGetDbSchemas", catalog="other") == []
    [key] = client.rows("CommandGetPrimaryKeys", table="items")
    assert (key["db_schema_name"], key["column_name"], key["key_sequence"]) == ("shop", "id", 1)
    assert client.rows("CommandGetImportedKeys") == []
    assert [r["type_name"] for r in client.rows("CommandGetXdbcTypeInfo", data_type=4)] == [
        "INTEGER"
    ]
    assert {r["info_name"]: r["value"] for r in client.rows("CommandGetSqlInfo")}[504] == '"'


def test_unauthenticated_and_malformed_calls_are_refused(bare):
    client = bare()
    for headers in ([], [(b"authorization", b"Bearer guess")], [(b"authorization", b"Basic !")]):
        with pytest.raises(flight.FlightUnauthenticatedError):
            client.client.list_actions(flight.FlightCallOptions(headers=headers))
    for descriptor in (
        flight.FlightDescriptor.for_command(b"\xff"),
        flight.FlightDescriptor.for_path("t"),
    ):
        with pytest.raises(flight.FlightServerError, match="message"):
            client.client.get_flight_info(descriptor, client.options)
    with pytest.raises(flight.FlightServerError, match="transaction has ended"):
        client.info("CommandStatementQuery", query="SELECT 1", transaction_id=b"\xff")


@pytest.mark.parametrize("ending", ["a conflict", "ROLLBACK"])
def test_nothing_commits_by_itself_once_a_transaction_has_ended(account, ending):
    connection, owner = account.adbc(autocommit=False), account.owner
    owner.sql("CREATE OR REPLACE TABLE k AS SELECT 1 AS i, 100 AS v")  # after the driver has begun
    with connection.cursor() as cursor, connection.cursor() as other:
        cursor.execute(update := "UPDATE k SET v = v - ?", [10])
        if ending == "ROLLBACK":
            other.execute(ending)
        else:
            owner.sql("UPDATE k SET v = v")
            with pytest.raises(dbapi.Error, match="Another transaction"):
                connection.commit()
        with pytest.raises(dbapi.Error, match="has ended"):
            cursor.execute(update, [10])
        with pytest.raises(dbapi.Error, match="has ended"):
            other.adbc_ingest("k", pa.table({"i": [2], "v": [0]}), "append")
    assert owner.sql("FROM k").fetchall() == [(1, 100)]


def test_parameters_are_stored_as_ingested_rows_are(account):
    odd = ["it's, [x]=\\", "NULL"]
    values = pa.table({
        "ns": pa.array([1_600_000_000_123_456_789, None], pa.timestamp("ns")),
        "clock": pa.array([123_456_789, 0], pa.time64("ns")),
        "months": pa.array([(1, 2, 3000), None], pa.month_day_nano_interval()),
        "map": pa.array([[tuple(odd)], []], pa.map_(pa.string(), pa.string())),
        "pair": pa.array([{"key": odd, "value": [0.1, None]}, None]),
        "far": pa.array([5_000_000, 0], pa.date32()),
    })  # fmt: skip
    with account.adbc().cursor() as cursor:
        cursor.adbc_ingest("a", values)
        cursor.execute("CREATE TABLE b AS FROM a LIMIT 0")
        cursor.executemany("INSERT INTO b VALUES (?, ?, ?, ?, ?, ?)", values)
        assert run(cursor, "SELECT count(*) FROM (FROM a INTERSECT FROM b)") == [(2,)]
        cursor.execute("SELECT count(*) FROM a WHERE ns = ?", values.select(["ns"]).slice(0, 1))
        assert cursor.fetchall() == [(1,)]
