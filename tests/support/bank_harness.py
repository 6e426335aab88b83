"""Starts and kills the processes of bank_writer.py, and audits their bank."""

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


class Tellers:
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
        for line in self._process.stdout:
            kind, number = line.split()
            if kind == "done":
                self.acknowledged.add(int(number))
            if kind == wanted:
                return int(number)
        return None


@contextmanager
def tellers_of(lake, **environment):
    command = [sys.executable, "-W", "ignore", bank_writer.__file__, str(lake)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=os.environ | environment, **pipes) as process:
        tellers = Tellers(process)
        try:
            yield tellers
        finally:
            for pid in list(tellers.pids):
                with suppress(ProcessLookupError):
                    tellers.kill(pid)
            process.stdin.close()
            tellers.read_until("the end")
            assert (errors := process.stderr.read()) == "", errors


def audit(db, acknowledged=()):
    """Every balance follows from the transfers, so the total is kept too."""
    for table, sign, side in (("checking", "-", "source"), ("savings", "+", "target")):
        query = BALANCES.format(start=bank_writer.START, sign=sign, table=table, side=side)
        assert db.sql(query).fetchall() == [(bank_writer.ACCOUNTS, 0)]
    assert set(acknowledged) <= {id_ for (id_,) in db.sql("SELECT id FROM transfers")}
