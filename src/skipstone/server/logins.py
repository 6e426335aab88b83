"""Checks passwords, and slows down guessing. No response reveals whether a user exists."""

from __future__ import annotations

import fcntl
import hashlib
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from skipstone.catalog.admin import passwords
from skipstone.common.identifiers import DEFAULT_ACCOUNT, fold_case
from skipstone.errors import AccessError
from skipstone.model.state.privileges import Principal
from skipstone.server import metrics
from skipstone.server.tenants import Tenant, Tenants
from skipstone.server.workers import Worker

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_LONGEST_WAIT = 30  # seconds, for the earlier attempts at the same name
_POLL_SECONDS = 0.02
_FORGET_AFTER_SECONDS = 900
_LONGEST_LOGIN = 300  # characters of "account/user"
_MAX_WAITING = 512  # each has a thread, even after its caller has hung up
_TOO_MANY = "There have been too many attempts to log in. Try again later."
_CONCURRENT_HASHES = 2  # each hash takes 64 MB


class Logins:
    """Authenticates users, and throttles the attempts at each login name.

    An unknown name is throttled and hashed like a real one, so that timing does not give it away.
    A name's throttle is a file with its pause and the time of its last attempt, which all workers
    share. Attempts at that name run one at a time, under the file's lock.
    """

    def __init__(self, tenants: Tenants, worker: Worker) -> None:
        self._tenants = tenants
        self._folder, self._next_sweep = Path(worker.folder, "logins"), 0.0
        self._folder.mkdir(exist_ok=True)
        self._hashing = worker.semaphore("hashing", _CONCURRENT_HASHES)
        self._waiting = threading.Semaphore(_MAX_WAITING // worker.count or 1)
        self._decoy_hash = passwords.hash_password(secrets.token_hex())

    def check(self, login: str, password: str) -> tuple[Tenant, Principal]:
        """Return the account and the user for "account/user" or "user", or raise AccessError."""
        if not self._waiting.acquire(blocking=False):
            metrics.LOGINS.labels("refused").inc()
            raise AccessError(_TOO_MANY)
        try:
            return self._check_throttled(login, password)
        finally:
            self._waiting.release()

    def _check_throttled(self, login: str, password: str) -> tuple[Tenant, Principal]:
        """Check a password after the name's pause, which each failure doubles."""
        account, _, name = login[:_LONGEST_LOGIN].rpartition("/")
        key = fold_case(account or DEFAULT_ACCOUNT), fold_case(name)
        path = self._folder / hashlib.sha256(ascii(key).encode()).hexdigest()
        with open(path, "a+") as throttle:
            _wait_for_lock(throttle)
            throttle.seek(0)
            pause, last = map(float, throttle.read().split() or (0, 0))
            time.sleep(max(0, last + pause - time.monotonic()))
            found = self._find(*key, password)
            longer = min(_LONGEST_PAUSE, 2 * pause or _FIRST_PAUSE)
            throttle.truncate(0)
            throttle.write(f"{0 if found else longer} {time.monotonic()}")
        metrics.LOGINS.labels("ok" if found else "refused").inc()
        if found is None:
            raise AccessError("The login or the password is wrong.")
        return found

    def forget_old(self) -> None:
        """Drop the throttles of the names that nobody has tried lately."""
        if time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + _FORGET_AFTER_SECONDS / 10
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):  # another worker sweeps too
                    if time.time() - path.stat().st_mtime > _FORGET_AFTER_SECONDS:
                        path.unlink()

    def _find(self, account: str, name: str, password: str) -> tuple[Tenant, Principal] | None:
        tenant = self._tenants.find(account)
        user = tenant and tenant.lake.catalog.principal_store.latest().find("user", name)
        with self._hashing:
            is_right = passwords.matches(
                (user and user.password_hash) or self._decoy_hash, password
            )
        return (tenant, user) if tenant and user and is_right else None


def _wait_for_lock(throttle: IO[str]) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(throttle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_POLL_SECONDS)
    metrics.LOGINS.labels("refused").inc()
    raise AccessError(_TOO_MANY)
