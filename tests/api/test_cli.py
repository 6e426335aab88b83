"""The `skipstone` command loads, queries and reports errors when run as a real process."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

COMMAND = [sys.executable, "-m", "skipstone"]


def run(*arguments, stdin=""):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)


def test_load_index_and_query(lake, tmp_path):
    (tmp_path / "rows.csv").write_text('id,name\n1,"a,b"\n2,NA\nNA,\n')
    loaded = run("load", lake, "t", tmp_path / "rows.csv")
    assert (loaded.returncode, loaded.stdout) == (0, "")
    assert loaded.stderr == f'Made a new lake at "{lake}".\nLoaded 3 rows into t.\n'

    script = tmp_path / "script.sql"
    script.write_bytes("\ufeffCREATE INDEX i ON t (id);\r\n-- all; of it\r\nFROM t;".encode())
    from_file = run("sql", lake, "-f", script, "--format", "csv")
    assert from_file.stdout == 'id,name\n1,"a,b"\n2,NA\n"",\n'
    assert "bytes" in from_file.stderr

    piped = run("sql", lake, "--format", "jsonl", stdin="FROM t WHERE id = 1; SELECT 5 AS n")
    assert list(map(json.loads, piped.stdout.splitlines())) == [{"id": 1, "name": "a,b"}, {"n": 5}]
    assert json.loads(run("sql", lake, "FROM t WHERE id = 9", "--format", "json").stdout) == []


@pytest.mark.thorough
def test_a_pipe_is_read_whole(lake):
    numbers = "".join(f"{n}\n" for n in range(100000))
    for sql in ("CREATE TABLE t AS FROM {0}; SELECT count(*) FROM t", "SELECT count(*) FROM {0}"):
        piped = run("sql", lake, sql.format("read_csv('/dev/stdin')"), stdin=numbers)
        assert "100000" in piped.stdout
    assert "100,000 rows" in run("load", lake, "u", "-", stdin=numbers).stderr
    piped = run("sql", lake, "SELECT count(*), sum(n) FROM '/dev/stdin'", stdin='{"n": 42}')
    assert "42" in piped.stdout
    failed = run("load", lake, "u", "-", "--no-header", stdin="1\n\x1b[2J\n")
    assert '"standard input", line 2' in failed.stderr
    assert "\x1b" not in failed.stderr


def test_a_result_streams(db, lake):
    endless = [*COMMAND, "sql", lake, "FROM range(1000000000000)", "--format", "csv"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(10) == b"range\n0\n1\n"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_table_is_printed_whole_and_harmless(lake):
    shown = run("sql", lake, "SELECT i, repeat('x', 300) || chr(27) || '[2J' FROM range(100) r(i)")
    assert shown.stdout.count("x" * 300) == 100
    assert "\x1b" not in shown.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["sql", "{lake}", "SELECT nope"], 1, "nope"),
        (["sql", "{lake}", "-f", "absent.sql"], 1, "absent.sql"),
        (["load", "{lake}", "t", "absent.csv"], 1, "absent.csv"),
        (["sql", "{lake}", "SELECT 1", "--format", "xml"], 2, "xml"),
    ],
)
@pytest.mark.thorough
def test_failures(lake, arguments, status, message):
    failed = run(*(argument.format(lake=lake) for argument in arguments))
    assert (failed.returncode, failed.stdout) == (status, "")
    assert message in failed.stderr
    assert "Traceback" not in failed.stderr


def test_demo(lake):
    # With fewer rows, a busy machine can hide the gains that the advisor measures.
    demo = run("demo", lake, "--rows", 1_000_000)
    assert demo.returncode == 0, demo.stderr
    for source in ("by_rider", "by_bike", "by_place"):
        assert source in demo.stdout
    assert "CREATE " in demo.stdout.partition("ADVISE")[2]
    assert "already has" in run("demo", lake).stderr


class Terminal:
    """Runs the command on a pseudo-terminal, as a user at a keyboard would."""

    def __init__(self, arguments, home):
        self.fd, child = pty.openpty()
        environment = os.environ | {
            "HOME": str(home),
            "TERM": "xterm",
            "PROMPT_TOOLKIT_NO_CPR": "1",
        }
        self.process = subprocess.Popen(
            [*COMMAND, *arguments], stdin=child, stdout=child, stderr=child, env=environment
        )
        os.close(child)
        self.unread = b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text.encode() not in self.unread:
            assert time.monotonic() < deadline, self.unread
            if select.select([self.fd], [], [], 1)[0]:
                self.unread += os.read(self.fd, 65536)
        self.unread = self.unread.partition(text.encode())[2]


def test_shell(db, lake, tmp_path):
    db.sql("CREATE TABLE journeys AS SELECT 41 AS answer")
    terminal = Terminal(["sql", str(lake)], home=tmp_path)
    try:
        terminal.wait_for("skipstone>")
        terminal.type("SELECT answer + 1\rFROM jour\t")
        terminal.wait_for("neys")
        terminal.type(";\r")
        terminal.wait_for(" ms; journeys: 1 of 1 files")
        terminal.wait_for("skipstone>")
        terminal.type("CREATE TABLE slow AS SELECT sum(hash(i)) FROM range(99999999999) r(i);\r")
        terminal.wait_for("%")
        terminal.process.send_signal(signal.SIGINT)
        terminal.wait_for("Cancelled.")
        terminal.wait_for("skipstone>")
        terminal.type("quit\r")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.fd)
    assert "FROM journeys;" in (tmp_path / ".skipstone_history").read_text()
    assert db.sql("SHOW TABLES").fetchall() == [("journeys",)]


def test_a_script_that_ends_inside_a_transaction_fails(lake):
    ended = run("sql", lake, "CREATE TABLE t (a INT); BEGIN; INSERT INTO t VALUES (1)")
    assert (ended.returncode, "rolled back" in ended.stderr) == (1, True)
    assert run("sql", lake, "--format", "csv", "SELECT count(*) AS n FROM t").stdout == "n\n0\n"


def test_a_missing_extra_is_named(tmp_path, root_key):
    program = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["cryptography", "fsspec", "obstore"]))
        import skipstone
        for sql, key in (
            ("SELECT 1", sys.argv[2]),
            ("CREATE EXTERNAL TABLE e FROM 's3://bucket/x/'", None),
            ("FROM read_parquet('s3://bucket/a.parquet')", None),
        ):
            try:
                skipstone.connect(sys.argv[1], key=key).sql(sql)
            except skipstone.NotSupportedError as error:
                print(str(error).split()[-1])
    """
    said = subprocess.check_output([sys.executable, "-c", program, tmp_path / "lake", root_key])
    assert said.split() == [b"'skipstone[crypto]'", b"'skipstone[s3]'", b"'skipstone[s3]'"]
