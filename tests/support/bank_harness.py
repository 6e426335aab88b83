"""Starts and kills the processes of bank_writer.py, and audits their bank.

A crash test creates the tables with `bank_writer.open_bank`, runs writers under `bank_writers`,
disturbs them, and then calls `audit`.
"""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import bank_writer

BALANCES = """
    SELECT count(*), count(*) FILTER (n <> {start} {sign} coalesce(moved, 0)) FROM {table}
    LEFT JOIN (SELECT {side} AS id, sum(amount) AS moved FROM transfers GROUP BY 1) USING (id)
"""


class BankWriters:
    """The writer processes of one lake, which a parent process forks on request.

    Attributes:
        acknowledged: The ids of the transfers that were reported as committed, as far as the output
            has been read. None of them may ever be lost.
        pids: The process ids of the writers that have not been killed.
    """

    def __init__(self, process):
        self.acknowledged = set()
        self._process = process
        self._started = 0
        self.pids = []

    def start(self):
        self._started += 1
        print(self._started, file=self._process.stdin, flush=True)
        self.pids.append(self.read_until("pid"))

    def kill(self, pid):
        self.pids.remove(pid)
        os.kill(pid, signal.SIGKILL)

    def read_until(self, wanted):
        """Read the writers' output up to a line of the wanted kind, and return its number.

        The kinds are "pid" for a new writer and "done" for a committed transfer. Any other kind
        reads to the end, and returns None.
        """
        for line in self._process.stdout:
            kind, number = line.split()
            if kind == "done":
                self.acknowledged.add(int(number))
            if kind == wanted:
                return int(number)
        return None


@contextmanager
def bank_writers(lake, **environment):
    """Yield `BankWriters` for the lake, with none started yet.

    On exit all writers are killed, and anything that one printed to standard error fails the test.

    Args:
        environment: Further environment variables for the writers.
    """
    command = [sys.executable, "-W", "ignore", bank_writer.__file__, str(lake)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
        writers = BankWriters(process)
        try:
            yield writers
        finally:
            for pid in list(writers.pids):
                with suppress(ProcessLookupError):
                    writers.kill(pid)
            process.stdin.close()
            writers.read_until("the end")
            assert (errors := process.stderr.read()) == "", errors


def audit(db, acknowledged=()):
    """Assert that every balance follows from the transfers, and no acknowledged one is lost."""
    for table, sign, side in (("checking", "-", "source"), ("savings", "+", "target")):
        query = BALANCES.format(start=bank_writer.START, sign=sign, table=table, side=side)
        assert db.sql(query).fetchall() == [(bank_writer.ACCOUNTS, 0)]
    assert set(acknowledged) <= {id_ for (id_,) in db.sql("SELECT id FROM transfers")}
