"""No size or number of messages takes a server past its memory, and our client splits its own."""

import http.client
import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext, suppress
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import flight
from server_process import PASSWORD, Server, add_users

import skipstone
from skipstone.client import protocol
from skipstone.interop.frames.wire_format import MESSAGE_BYTES, in_messages

LIMIT = 10**9 // 16
MB = 10**6
thorough = pytest.mark.thorough


def small_server(lake, memory="1GB"):
    with skipstone.connect(lake) as db:
        add_users(db, admin="boss")
    return closing(Server(lake, "--memory-limit", memory))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with small_server(tmp_path_factory.mktemp("limits") / "lake") as server:
        yield server


@pytest.fixture
def server(request, lake, shared):
    """A server with little memory. Thorough tests need most of that, so each gets its own."""
    is_heavy = request.node.get_closest_marker("thorough")
    with small_server(lake) if is_heavy else nullcontext(shared) as server:
        yield server


@pytest.fixture
def remote(server):
    with server.connect("boss") as db:
        yield db
        assert db.sql("SELECT 1").fetchall() == [(1,)]


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def opening(stream):
    fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", "te": "trailers"}
    fields = {":path": "/arrow.flight.protocol.FlightService/DoAction"} | fields
    fields["content-type"] = "application/grpc"
    texts = ((name.encode(), value.encode()) for name, value in fields.items())
    block = b"".join(b"\0%c%s%c%s" % (len(n), n, len(v), v) for n, v in texts)
    return frame(1, 4, stream, block)


def raw(server):
    """Return a socket to the server, on which a test speaks HTTP/2 itself."""
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 20)
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0))
    return connection


def expect(connection, text):
    heard = b""
    while text not in heard:
        heard += (part := connection.recv(1 << 16))
        assert part, heard


def test_a_message_is_refused_by_its_length_alone(server):
    prefix = struct.pack(">BI", 0, LIMIT + 1)
    with raw(server) as connection:
        padded = frame(0, 8, 1, b"\2" + prefix[:3] + b"\0\0")
        connection.sendall(opening(1) + padded + frame(0, 0, 1, prefix[3:]))
        expect(connection, b"limit of 62,500,000")


def test_an_oversized_message_fails_only_its_own_call(server):
    with flight.connect(server.url) as client:
        for _ in range(3):
            with pytest.raises(pa.ArrowInvalid, match="over the server's limit"):
                list(client.do_action(flight.Action("x", bytes(LIMIT))))
        assert client.authenticate_basic_token("boss", PASSWORD)


def test_a_compressed_message_is_refused(server):
    gzip = [("grpc.default_compression_algorithm", 2)]
    with (
        flight.connect(server.url, generic_options=gzip) as client,
        pytest.raises(pa.ArrowInvalid, match="no compressed message"),
    ):
        list(client.do_action(flight.Action("x", bytes(MB))))


@pytest.mark.parametrize(("calls", "size"), [(2, LIMIT), (513, 100)])
def test_unfinished_unauthenticated_calls_make_room_for_others(lake, calls, size):
    # Each call has a thread, whose stack counts against the memory limit as it is made.
    with (
        small_server(lake, "1GB" if size == LIMIT else "8GB") as server,
        server.connect("boss") as remote,
        raw(server) as connection,
    ):
        for stream in range(1, 2 * calls, 2):
            connection.sendall(opening(stream) + frame(0, 0, stream, struct.pack(">BI", 0, size)))
        expect(connection, b"too many calls or large messages")
        assert remote.sql("SELECT length(?)", ["x" * MB]).fetchall() == [(MB,)]
        server.connect("boss").close()


def test_a_failed_login_earns_no_more_room(server):
    with raw(server) as connection:
        connection.sendall(opening(1) + frame(0, 1, 1, bytes(5)))
        expect(connection, b"Log in with")
        for stream in (3, 5):
            connection.sendall(opening(stream) + frame(0, 0, stream, struct.pack(">BI", 0, LIMIT)))
        expect(connection, b"too many calls or large messages")


def test_endless_headers_end_the_connection(server):
    with raw(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(frame(1, 0, 1))
        for _ in range(10_000):
            connection.sendall(frame(9, 0, 1, bytes(16_000)))


@pytest.mark.parametrize(
    ("request_", "header", "status"),
    [
        (("GET", "/healthz"), ("Content-Length", 900 * MB), 413),
        (("POST", "/login"), ("Content-Length", 900 * MB), 413),
        (("POST", "/login"), ("Content-Length", MB), 413),
        (("POST", "/login"), ("Transfer-Encoding", "chunked"), 411),
    ],
)
def test_the_console_refuses_a_body_before_it_arrives(server, request_, header, status):
    port = urlsplit(server.console).port
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as console:
        console.putrequest(*request_)
        console.putheader("Cookie", f"skipstone-{port}=x")
        console.putheader("Content-Type", "application/x-www-form-urlencoded")
        console.putheader(*header)
        console.endheaders()
        assert console.getresponse().status == status


@pytest.mark.parametrize("size", [10 * MB, pytest.param(70 * MB, marks=thorough)])
@pytest.mark.parametrize("way", ["write", "executemany"])
def test_our_client_splits_lists_of_rows(remote, size, way):
    texts = [f"{n:03}" + "x" * (size // 100 - 3) for n in range(100)]
    remote.sql("CREATE OR REPLACE TABLE t (s VARCHAR)")
    before = remote.version
    if way == "write":
        remote.write("t", [{"s": each} for each in texts])
    else:
        remote.cursor().executemany("INSERT INTO t VALUES (?)", [(each,) for each in texts])
    totals = f"SELECT count(DISTINCT s[:3]), sum(length(s)) FROM t AT (VERSION => {before + 1})"
    assert remote.sql(totals).fetchall() == [(100, size)]


@pytest.mark.parametrize("size", [10 * MB, pytest.param(70 * MB, marks=thorough)])
def test_our_client_splits_parameters(remote, size):
    texts = [f"{n:03}" + "x" * (size // 100 - 3) for n in range(100)]
    named = {f"p{n}": each for n, each in enumerate(texts)}
    starts = remote.sql("SELECT " + ", ".join(f"${name}[:3]" for name in named), named)
    assert starts.fetchall() == [tuple(each[:3] for each in texts)]


@thorough
@pytest.mark.parametrize("form", ["arrow", "views", "dictionary", "nested", "polars", "file"])
def test_our_client_splits_frames_and_files(remote, tmp_path, form):
    texts = pa.array([f"{n:04}" + "x" * 9996 for n in range(7000)])
    forms = {"views": texts.cast(pa.string_view()), "dictionary": texts.dictionary_encode()}
    lists = pa.ListArray.from_arrays(range(7001), forms["dictionary"])
    maps = pa.MapArray.from_arrays(range(7001), ["k"] * 7000, forms["views"])
    forms["nested"] = pa.StructArray.from_arrays([maps, lists], ["a", "b"])
    data = pa.table({"s": forms.get(form, texts)})
    if form == "file":
        pl.from_arrow(data).write_parquet(tmp_path / "rows.parquet")
        remote.load("t", tmp_path / "rows.parquet")
    elif form == "nested":
        remote.register("t", data)
    else:
        remote.write("t", pl.from_arrow(data) if form == "polars" else data)
    for value in ("s.a['k']", "s.b[1]") if form == "nested" else ("s",):
        totals = f"SELECT sum({value}[:4]::INT), sum(length({value})) FROM t"
        assert remote.sql(totals).fetchall() == [(sum(range(7000)), 70 * MB)]


@thorough
def test_one_value_over_the_limit_is_a_clear_error(remote):
    value = "x" * (LIMIT + 1)
    for attempt in (
        lambda: remote.sql("SELECT length(?)", [value]),
        lambda: remote.sql(f"SELECT '{value}'"),
        lambda: remote.write("never", [{"s": "small"}, {"s": value}]),
        lambda: remote.write("never", pa.table({"s": ["small", value, *["y" * MB] * 20]})),
    ):
        with pytest.raises(skipstone.OperationalError, match=r"^A message of .* server's limit"):
            attempt()
    assert ("never",) not in remote.sql("SHOW TABLES").fetchall()


@thorough
def test_adbc_ingests_large_batches(server, remote):
    from adbc_driver_flightsql import DatabaseOptions, dbapi

    login = {"username": "boss", "password": PASSWORD}
    login[DatabaseOptions.WITH_MAX_MSG_SIZE.value] = str(1000 * MB)
    with dbapi.connect(server.url, login, autocommit=True) as adbc, adbc.cursor() as cursor:
        assert cursor.adbc_ingest("large", pa.table({"s": ["x" * 1000] * 50_000})) == 50_000
        with pytest.raises(dbapi.Error, match="over the server's limit"):
            cursor.adbc_ingest("larger", pa.table({"s": ["x" * 1000] * 70_000}))


@pytest.mark.parametrize("megabytes", [48, 100, pytest.param(2000, marks=thorough)])
def test_a_compressed_batch_counts_by_its_true_size(server, remote, megabytes):
    zeros = pa.Array.from_buffers(pa.int64(), MB, [None, pa.py_buffer(bytes(8 * MB))])
    batch = pa.record_batch({f"c{n}": zeros for n in range(megabytes // 8)})
    call = {"call": "register", "table": "zeros"}
    command = flight.FlightDescriptor.for_command(protocol.MARK + protocol.dump(call))
    refused = pytest.raises(pa.ArrowInvalid, match="uncompressed, is over")
    with flight.connect(server.url) as client, refused if megabytes > 62 else nullcontext():
        options = flight.FlightCallOptions(
            headers=[client.authenticate_basic_token("boss", PASSWORD)],
            write_options=pa.ipc.IpcWriteOptions(compression="zstd"),
        )
        writer, _ = client.do_put(command, batch.schema, options)
        writer.write_batch(batch)
        writer.write_metadata(protocol.MARK)
        writer.close()


@thorough
def test_many_unauthenticated_clients_at_once(server, remote):
    action = flight.Action("x", bytes(40 * MB))

    def send(_):
        own = [("grpc.use_local_subchannel_pool", 1)]
        with flight.connect(server.url, generic_options=own) as client, suppress(pa.ArrowException):
            list(client.do_action(action, flight.FlightCallOptions(timeout=60)))

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(send, range(72)))
    with ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(raw(server))
        server.connect("boss").close()


@thorough
def test_a_relay_that_dies_starts_again(server):
    [relay] = server.children("relay")
    os.kill(relay, signal.SIGKILL)
    server.connect("boss").close()


@pytest.mark.parametrize("form", ["in order", "scattered", "shared", "large", "in an array"])
def test_list_views_are_split(form):
    starts = np.arange(1000) * 1000
    starts = {"scattered": starts[np.arange(1000) * 7 % 1000], "shared": starts % 3000}.get(
        form, starts
    )
    kind = pa.LargeListViewArray if form == "large" else pa.ListViewArray
    nulls = pa.array(np.arange(1000) % 9 == 0)
    views = kind.from_arrays(starts, np.arange(1000), np.arange(10**6), mask=nulls)
    column = pa.FixedSizeListArray.from_arrays(views, 2) if form == "in an array" else views
    parts = list(in_messages(pa.record_batch({"x": column})))
    assert len(parts) < 20 and max(each.serialize().size for each in parts) < MESSAGE_BYTES + 1000
    assert pa.chunked_array([each["x"] for each in parts]).equals(pa.chunked_array([column]))


def test_text_travels_as_utf8(remote):
    text = "é語😀\n" * 1000
    assert len(protocol.dump([text])) < 1.2 * len(text.encode())
    assert remote.sql("SELECT ?", [text]).fetchall() == [(text,)]
    with pytest.raises(skipstone.Error):
        remote.sql("SELECT ?", ["\ud800"])
