"""Programs start a Ray cluster, join one, or lose theirs, and leave nothing behind.

Each program is a process of its own.
"""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from servers import RayCluster, free_port
from shared_workers import is_alive, wait_until

import skipstone

PROGRAM = """
import os, sys, threading, skipstone
db = skipstone.connect(sys.argv[1], key=sys.argv[2] or None)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except (skipstone.Error, KeyboardInterrupt) as error:
        print(type(error).__name__, ascii(str(error)), flush=True)
"""
SET_UP = (
    "CREATE TABLE IF NOT EXISTS t WITH (file_rows = 4096) AS FROM range(100000) r(i);"
    "CREATE WAREHOUSE IF NOT EXISTS w WITH (size = 'small');"
    "USE WAREHOUSE w; SET distribute = 'always'"
)
QUERY, ANSWER = "SELECT count(*) FROM (SELECT i FROM t GROUP BY i)", "[(100000,)]"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at /proc")


class Program:
    """A Python process that evaluates the expressions that a test sends it."""

    def __init__(self, process, mark):
        self.process, self._mark = process, mark.encode()

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def evaluate(self, expression):
        self.send(expression)
        return self.process.stdout.readline().strip()

    def sql(self, text):
        return self.evaluate(f"db.sql({text!r}).fetchall()")

    def workers(self):
        return eval(self.evaluate(f"__import__('shared_workers').report(db, {QUERY!r}).processes"))

    def family(self):
        """Return the program's process and all that it has started.

        Its environment alone does not identify a worker, which overwrites that with its title.
        """
        found, parents = set(), {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                parents[int(folder.name)] = parent_of(folder.name)
                found |= (
                    {int(folder.name)} if self._mark in (folder / "environ").read_bytes() else set()
                )
        return found | {child for child, parent in parents.items() if parent in found}


def parent_of(process):
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].split()[1])


@contextmanager
def program(lake, key="", **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    own = {"MARK": uuid.uuid4().hex, "PYTHONPATH": str(Path(__file__).parents[1] / "support")}
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, lake, key], env=inherited | own | environment,
        stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
    ) as process:  # fmt: skip
        running = Program(process, own["MARK"])
        assert running.sql(SET_UP) == "[]"
        yield running


def listening_addresses(processes):
    sockets = set()
    for each in (link for pid in processes for link in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            sockets.add(os.readlink(each))
    lines = [Path("/proc/net", name).read_text().splitlines()[1:] for name in ("tcp", "tcp6")]
    rows = (line.split() for each in lines for line in each)
    return {row[1][:-5] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.thorough
@pytest.mark.parametrize("end", ["close", "exit", "kill"])
def test_a_local_cluster_is_on_loopback_and_leaves_nothing(lake, tmp_path, end):
    with program(lake) as running:
        assert running.sql(QUERY) == ANSWER
        workers, others = running.workers(), running.family() - {running.process.pid}
        assert others > set(workers)
        addresses = listening_addresses(running.family())
        assert addresses and all(each.endswith("0100007F") for each in addresses)
        folder = Path(os.readlink(f"/proc/{workers[0]}/cwd"))
        assert folder.name.startswith("ray-")
        if end == "close":
            running.evaluate("db.close()")
        else:
            running.process.stdin.close() if end == "exit" else running.process.kill()
        wait_until(lambda: not any(map(is_alive, others)))
    assert running.process.returncode == (-signal.SIGKILL if end == "kill" else 0)
    assert not folder.exists() and not list(tmp_path.glob("cache/skipstone/ray-*"))
    if end != "kill":
        with skipstone.connect(lake) as db:
            assert db.sql("SHOW WAREHOUSES").fetchone()[1] == "suspended"
            assert db.sql("SHOW USAGE").fetchone()[3] > 0


@pytest.mark.thorough
def test_the_compaction_job_uses_a_warehouse_and_stops_cleanly(lake):
    with skipstone.connect(lake) as db:
        db.sql("CREATE WAREHOUSE w; CREATE TABLE t (i BIGINT) WITH (write_only = true)")
        db.sql("INSERT INTO t FROM range(2000000); INSERT INTO t FROM range(2000000)")
    options = ["--warehouse", "w", "--watch", "--strategy", "full"]
    command = [sys.executable, "-m", "skipstone", "compact", lake, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert "merged" in job.stderr.readline().lower()
        job.terminate()
        assert job.stderr.read() == "Stopped.\n"
    with skipstone.connect(lake) as db:
        assert job.returncode == 0 and db.sql("SHOW USAGE").fetchone()[2] == "w"


@pytest.mark.thorough
def test_a_local_cluster_that_dies_is_replaced(lake):
    with program(lake) as running:
        old = running.workers()
        folder = Path(os.readlink(f"/proc/{old[0]}/cwd"))
        for process in running.family() - {running.process.pid}:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        assert running.sql(QUERY) == ANSWER
        assert set(running.workers()).isdisjoint(old) and not folder.exists()
    assert running.process.returncode == 0


def test_a_ray_that_cannot_be_reached_is_named(lake):
    with program(lake, RAY_ADDRESS=f"127.0.0.1:{free_port()}") as running:
        assert "OperationalError 'Ray cannot be reached at RAY_ADDRESS" in running.sql(QUERY)
        assert (
            running.sql(f"ALTER WAREHOUSE w SET (size = 'large'); DROP WAREHOUSE w; {QUERY}")
            == ANSWER
        )


@pytest.mark.thorough
def test_ctrl_c_at_the_start_and_a_fork_do_no_harm(lake):
    with program(lake) as running:
        for seconds in (0.2, 1.5):
            running.evaluate(f"threading.Timer({seconds}, os.kill, [os.getpid(), 2]).start()")
            assert running.sql(QUERY).startswith("KeyboardInterrupt")
        assert running.sql(QUERY) == ANSWER
        resume = "skipstone.connect(sys.argv[1]).sql('ALTER WAREHOUSE w RESUME')"
        assert "in a fork" in running.evaluate(f"os.wait() if os.fork() else {resume}")
        assert running.evaluate("os._exit(0)").endswith(", 0)")


@pytest.mark.thorough
def test_programs_share_a_warehouse_on_two_nodes(lake, tmp_path, root_key):
    with closing(RayCluster(nodes=2, cpus=2)) as cluster:
        with program(lake, **cluster.environment) as first:
            workers = first.workers()
            assert len(set(map(parent_of, workers))) == 2
            refusal = first.sql("ALTER WAREHOUSE w SET (size = 'large')")
            assert "needs 8 workers of 1 CPU each" in refusal and "has room for 4" in refusal
        with program(tmp_path / "encrypted", root_key, **cluster.environment) as encrypted:
            assert encrypted.sql(f"ALTER WAREHOUSE w SET (size = 'xsmall'); {QUERY}") == ANSWER
            apart = "lambda: [{'Alive': True, 'NodeManagerAddress': each} for each in 'ab']"
            encrypted.evaluate(f"setattr(sys.modules['ray'], 'nodes', {apart})")
            assert encrypted.sql(QUERY).startswith(
                "AccessError"
            ) and "RAY_USE_TLS" in encrypted.sql(QUERY)
            encrypted.sql("DROP WAREHOUSE w")
        with program(lake, **cluster.environment) as second:
            assert second.workers() == workers
            second.send(f"{{db.sql({QUERY!r}).fetchone() for _ in range(60)}}")
            cluster.lose_last_node()
            assert second.process.stdout.readline().strip() == "{(100000,)}"
